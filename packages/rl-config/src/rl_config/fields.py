"""How a setting declares its help text and its range."""

import copy
import dataclasses
from typing import Any


def setting(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """A dataclass field with a help text and optional bounds. Each instance gets its own copy of `default`."""
    metadata = {"help": help, "at_least": at_least, "above": above, "at_most": at_most, "below": below}
    if default is dataclasses.MISSING:
        return dataclasses.field(metadata=metadata)
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
