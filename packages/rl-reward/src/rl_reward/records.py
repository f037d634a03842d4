"""What goes into the reward loop and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One completion to score. Samples of one prompt share a `group`; None is a group of its own."""

    prompt: str | list[dict[str, Any]]
    completion: str
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    completion_ids: Sequence[int] = ()
    group: int | None = None


@dataclass(frozen=True)
class Score:
    """A sample's reward and further figures. An unscored sample has no `reward`, and `error` says why."""

    reward: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
