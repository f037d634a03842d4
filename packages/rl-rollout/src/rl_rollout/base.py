"""What every sampler takes and gives."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rl_config import RolloutConfig
from rl_controller import PerToken, Routes, array_of
from rl_controller.media import Media

REPORT_SECONDS = 0.02
"""How long a sampler lets ids gather before it calls a request's `on_ids` again."""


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
    min_p: float = 0.0
    """Tokens less likely than this share of the likeliest one are left out."""
    stop: tuple[str, ...] = ()
    """Strings that end a sample, with the token that completes one. Those of special tokens count too."""
    routes: bool = False
    """Whether the result tells which experts each token took. The sampler must have been opened with `routes`."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, Integral) or self.max_new_tokens < 1:
            raise ValueError(f"Need a whole number of 1 or more as max_new_tokens, not {self.max_new_tokens!r}.")
        # Logits divided by less would overflow, and fail the samples that are decoded beside this one.
        if not (self.temperature == 0 or 1e-30 <= self.temperature < math.inf):
            raise ValueError(f"Need a temperature of 0, or a finite one from 1e-30 up, not {self.temperature}.")
        if not 0 < self.top_p <= 1 or self.top_k < 0:
            raise ValueError(f"Need 0 < top_p <= 1 and top_k >= 0, not {self}.")
        if not 0 <= self.min_p <= 1 or isinstance(self.stop, str) or "" in self.stop:
            raise ValueError(f"Need 0 <= min_p <= 1, and as stop a list of strings that aren't empty, not {self}.")
        object.__setattr__(self, "stop_ids", tuple(self.stop_ids))
        object.__setattr__(self, "stop", tuple(self.stop))

    @classmethod
    def of(cls, config: RolloutConfig, eos_token_id: int | None = None) -> "SamplingParams":
        """The settings of a run. Pass the tokenizer's end-of-text id, which some models don't declare themselves."""
        return cls(
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            min_p=config.min_p,
            stop=tuple(config.stop),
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
    resumed: int = 0
    """How many of the last ids of `history` begin this sample, which an abort cut. A stop string may start there."""
    on_ids: Callable[[int, list[int]], None] | None = field(default=None, compare=False)
    """Called now and then while it is sampled, with a place in the sample and the ids from there on.

    It changes no token. The last ids come only with the result, and all of them on a backend that can't stream.
    """
    routes_from: int = 0
    """With `params.routes`: how many of the first ids, of the prompt and then `history`, have their routes already."""


@dataclass(frozen=True)
class Generation:
    ids: PerToken[int] = PerToken()
    """As sampled, with the stop id if there was one."""
    logprobs: PerToken[float] = PerToken()
    """At the request's temperature (1 if greedy), before top-p, top-k and min-p: what a trainer computes."""
    finish_reason: Literal["stop", "length", "abort"]  # type: ignore[misc]  # PerToken() is no default.
    """`abort` comes only from a sampler whose `abort` was called, and may have no ids."""
    versions: list[tuple[int, int]]  # type: ignore[misc]
    """For each span of `ids`: where it starts, and the version of the weights that sampled it."""
    routes: Routes | None = field(default=None, compare=False)
    """If it was asked for and there are ids: of the prompt, the history and `ids[:-1]`, from `routes_from` on.

    A token that was computed twice, as after a preemption, has the routes with which it predicted the next.
    """

    @property
    def id_array(self) -> NDArray[np.int64]:
        return array_of(self, "ids", np.int64)

    @property
    def logprob_array(self) -> NDArray[np.float32]:
        return array_of(self, "logprobs", np.float32)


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


def check_routes(request: Request, records: bool) -> None:
    """Refuses a request for routes that a sampler can't answer. `records` says whether it was opened with `routes`."""
    if not request.params.routes:
        return
    if not records:
        raise ValueError("A request asks for routes, but the sampler wasn't opened with routes=True.")
    if not 0 <= request.routes_from < (length := len(request.prompt_ids) + len(request.history)):
        raise ValueError(f"routes_from={request.routes_from} must be a place in the request's {length} ids.")
