"""`slime.utils.types`, as far as reward functions use it."""

import enum
from dataclasses import dataclass, field
from typing import Any

__all__ = ["Sample"]


@dataclass(kw_only=True)
class Sample:
    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    prompt: str | list[dict[str, Any]] = ""
    response: str = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    response_length: int = 0
    loss_mask: list[int] | None = None
    reward: float | dict[str, Any] | None = None
    index: int | None = None
    group_index: int | None = None
    status: Status = Status.PENDING
