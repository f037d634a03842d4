"""How a model's devices divide the work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataParallel:
    """Which share of a batch a rank is given."""

    rank: int = 0
    size: int = 1
    collects: bool = True
    """Whether this rank's results count. Of the ranks that are given the same share, that is true for one."""
