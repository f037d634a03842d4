"""What goes into the reward loop and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_config.support.thinking import split_thinking


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One completion to score. Samples of one prompt share a `group`; None is a group of its own."""

    prompt: str | list[dict[str, Any]]
    completion: str
    """Only the policy's own text, never a tool's."""
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    """The name of its row's source. A reward that has `sources` scores only those."""
    completion_ids: Sequence[int] = ()
    group: int | None = None
    messages: Sequence[dict[str, Any]] = ()
    """The turns after the prompt, with tool calls and results. Empty: one assistant message with `completion`."""
    text: str | None = None
    """The prompt as the policy's template rendered it."""
    truncated: bool = False
    stops: Sequence[str] = ()
    """The strings at which sampling ends. The one that ended it is still in the text."""
    reward: float | None = None
    """What an agent or environment gave itself: one more term, of weight 1."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    """Why the episode failed. No reward source sees such a sample."""
    outage: bool = False
    """Whether `error` is no fault of the policy's, so that the sample is unscored instead of failed."""
    thinking: str = ""
    """The policy's reasoning, without its markers."""
    reply: str | None = None
    """What follows the reasoning; empty if that never ended. None: it is found in `completion`."""
    opening: str | list[dict[str, Any]] | None = None
    """What the model was given before its first turn, system prompt and environment's opening included."""
    transcript: str | None = None
    """The whole response as text, with tool calls and results. None: it is `completion`."""
    environment: Any = None
    tool_results: Sequence[Any] = ()
    """For each of the tools' messages: the list that its tool returned, or else its text."""
    tool_rewards: Sequence[float] = ()
    """What tools gave for each call. Only a function turns them into reward."""


def asked(sample: Sample) -> list[dict[str, Any]]:
    """The messages that the model was given."""
    opening = sample.opening or sample.prompt
    return [{"role": "user", "content": opening}] if isinstance(opening, str) else opening


def shown(sample: Sample) -> str | list[dict[str, Any]]:
    """The prompt in the row's form, with what was added for the model: a text stays a text."""
    if not isinstance(sample.prompt, str):
        return asked(sample)
    texts = (text_of(message) for message in reversed(asked(sample)) if message["role"] == "user")
    return next((text for text in texts if sample.prompt in text), sample.prompt)


def parts_of(sample: Sample) -> dict[str, Any]:
    """What rewards get as `thinking`, `reply` and `truncated`."""
    thinking, reply = split_thinking(sample.completion) if sample.reply is None else (sample.thinking, sample.reply)
    return {"thinking": thinking, "reply": reply, "truncated": sample.truncated}


def replied(sample: Sample) -> list[dict[str, Any]]:
    return list(sample.messages) or [{"role": "assistant", "content": sample.completion}]


def text_of(message: Mapping[str, Any]) -> str:
    """A message's content, without its images."""
    content = message.get("content") or ""
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else str(content)


@dataclass(frozen=True)
class Score:
    """A sample's reward and further figures. A failed or unscored sample has no `reward`, and `error` says why."""

    reward: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    failed: bool = False
    """Whether it has no reward because a reward or agent raised or timed out, or its episode was cut off."""
    passed: bool | None = field(default=False, compare=False)
    """Whether the source that grades the answer gave full marks. What other sources add makes no pass.

    None if it is a rating, such as a judge's 7, whose full marks aren't known.
    """
