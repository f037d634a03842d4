"""95% intervals over problems. A problem's samples, and the rows that repeat it, move together."""

import math
from collections.abc import Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**20

Problems = Sequence[Sequence[float]]
"""For each problem, its values. None is empty."""


def rate_interval(problems: Problems) -> tuple[float, float]:
    """Wilson's, for the mean of values from 0 to 1. It has a width even where all are 0, or all are 1."""
    share, pull = _moment(problems, 1), _Z**2 / _effective_count(problems)
    middle, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(min((middle - half) / (1 + pull), share), 0.0), min(max((middle + half) / (1 + pull), share), 1.0)


def rate_difference_interval(problems: Problems) -> tuple[float, float]:
    """For the mean of paired differences of rates: the normal interval, with two made-up problems added.

    Those are half a win, half a loss and one tie, so a few problems that all agree prove nothing.
    """
    count = _effective_count(problems)
    means = [[math.fsum(values) / len(values)] * len(values) for values in problems]
    difference = _moment(means, 1)
    middle, square = count * difference / (count + 2), (count * _moment(means, 2) + 1) / (count + 2)
    half = _Z * math.sqrt((square - middle**2) / (count + 2))
    return max(min(middle - half, difference), -1.0), min(max(middle + half, difference), 1.0)


def mean_interval(problems: Problems) -> tuple[float, float]:
    """A bootstrap's, which draws whole problems. NaN with fewer than two."""
    import numpy

    if len(problems) < 2:
        return math.nan, math.nan
    sums, counts = numpy.array(list(map(math.fsum, problems))), numpy.array(list(map(len, problems)))
    random, at_once = numpy.random.default_rng(0), max(_DRAWS_AT_ONCE // len(problems), 1)
    means = []
    for done in range(0, _RESAMPLES, at_once):
        drawn = random.integers(len(problems), size=(min(at_once, _RESAMPLES - done), len(problems)))
        means.append(sums[drawn].sum(1) / counts[drawn].sum(1))
    low, high = numpy.quantile(numpy.concatenate(means), [0.025, 0.975])
    return float(low), float(high)


def _moment(problems: Problems, power: int) -> float:
    return math.fsum(value**power for values in problems for value in values) / sum(map(len, problems))


def _effective_count(problems: Problems) -> float:
    """The number of problems, or less where some weigh more than others."""
    return sum(map(len, problems)) ** 2 / sum(len(values) ** 2 for values in problems)
