"""Tells rewards that differ from rewards that were only rounded differently, such as 0.3 and 0.1 + 0.2."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

_FLOAT64_ERROR = 1e-12
_FLOAT32_ERROR = 2.0**-22
_LARGEST_FLOAT32_GAP = 1e-5
"""Beyond this a gap is real, however large the rewards are."""


def differ(rewards: Iterable[float]) -> bool:
    """Whether the lowest and the highest are further apart than rounding puts them."""
    values = list(rewards)
    if not values:
        return False
    low, high = min(values), max(values)
    size = max(abs(low), abs(high))
    return high - low > max(_FLOAT64_ERROR * max(size, 1), min(_FLOAT32_ERROR * size, _LARGEST_FLOAT32_GAP))


def levelled(rewards: Sequence[float]) -> list[float]:
    """The rewards, with those that differ only by rounding made exactly equal."""
    level = {reward: reward for reward in rewards}
    for lower, higher in pairwise(sorted(level)):
        if not differ([level[lower], higher]):
            level[higher] = level[lower]
    return [level[reward] for reward in rewards]
