"""How a model's devices divide the work, and the rules for it that hold on every engine."""

from dataclasses import dataclass

from rl_config.layout import check_layout as check_layout
from rl_config.layout import data_size as data_size


@dataclass(frozen=True)
class DataParallel:
    """Which share of a batch a rank is given."""

    rank: int = 0
    size: int = 1
    collects: bool = True
    """Whether this rank's results count. Of the ranks that are given the same share, that is true for one."""
