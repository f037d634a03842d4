"""What every sampler takes and gives."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol

from rl_config import RolloutConfig
from rl_controller.media import Media


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """All that shapes a sample. A model's own generation config never does, apart from its stop ids."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: tuple[int, ...] = ()
    """Ids that end a sample, besides those that the model declares."""

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.temperature < 0 or not 0 < self.top_p <= 1 or self.top_k < 0:
            raise ValueError(f"Need max_new_tokens >= 1, temperature >= 0, 0 < top_p <= 1 and top_k >= 0, not {self}.")
        object.__setattr__(self, "stop_ids", tuple(self.stop_ids))

    @classmethod
    def of(cls, config: RolloutConfig, eos_token_id: int | None = None) -> "SamplingParams":
        """The settings of a run. Pass the tokenizer's end-of-text id, which some models don't declare themselves."""
        return cls(
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            stop_ids=() if eos_token_id is None else (eos_token_id,),
        )


@dataclass(frozen=True)
class Request:
    """One sample. Its random draws depend on `seed` alone, not on what else is being sampled."""

    prompt_ids: Sequence[int]
    params: SamplingParams
    seed: int = 0
    history: Sequence[int] = ()
    """Ids between the prompt, which a group shares, and the new ones: earlier turns, or what preceded an abort."""
    continues: bool = False
    """Whether a request that extends this one may follow, so that its cache is worth keeping."""
    media: Media | None = None
    """The prompt's images and videos."""


@dataclass(frozen=True)
class Generation:
    ids: list[int]
    """As sampled, with the stop id if there was one."""
    logprobs: list[float]
    """At the request's temperature (1 if greedy), before top-p and top-k: what a trainer computes for these ids."""
    finish_reason: Literal["stop", "length", "abort"]
    """`abort` comes only from a sampler whose `abort` was called, and may have no ids."""
    versions: list[tuple[int, int]]
    """For each span of `ids`: where it starts, and the version of the weights that sampled it."""


class Sampler(Protocol):
    async def generate(self, request: Request) -> Generation:
        """Call it many times at once: concurrent requests are batched, and equal prompts are computed once.

        Cancelling the call aborts the request.
        """

    def episode(self, prompt_ids: Sequence[int]) -> AbstractContextManager[None]:
        """Goes around the turns of an episode, so that each finds the cache of those before it.

        For a prompt with media, pass its `prompt_key`.
        """
        return nullcontext()
