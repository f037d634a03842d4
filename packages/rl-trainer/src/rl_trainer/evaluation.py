"""What `rl eval` adds to a validation: several samples for each prompt, pass@k, and 95% intervals over prompts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import batched
from statistics import NormalDist, fmean
from typing import TYPE_CHECKING, Any

from rl_trainer.data import Prompt
from rl_trainer.metrics import Metrics, by_source, validation_metrics

if TYPE_CHECKING:
    from rl_trainer.collect import Episode

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
_ROUNDING = 1e-9  # Weights such as 0.7, 0.2 and 0.1 add up to just under 1.

Groups = Sequence[Sequence[float | None]]


class Repeated(Sequence[Prompt]):
    """Each prompt several times in a row. No list, since a prompt's pictures are loaded when it is taken."""

    def __init__(self, prompts: Sequence[Prompt], times: int) -> None:
        self._prompts, self._times = prompts, times

    def __len__(self) -> int:
        return len(self._prompts) * self._times

    def __getitem__(self, index: int | slice) -> Any:
        at = range(len(self))[index]
        return [self[each] for each in at] if isinstance(at, range) else self._prompts[at // self._times]


def evaluation_metrics(episodes: Sequence[Episode], samples: int, pass_reward: float) -> Metrics:
    """`episodes` holds each prompt's `samples` in a row."""
    metrics = validation_metrics(episodes)
    for prefix, members in by_source(episodes).items():
        groups = list(batched((episode.score.reward for episode in members), samples))
        for name, value in estimates(groups, pass_reward).items():
            metrics.setdefault(f"{prefix}/{name}", value)
    return metrics


def estimates(groups: Groups, pass_reward: float) -> Metrics:
    """From each prompt's rewards. k is each power of 2 below the number of samples, and that number."""
    samples = len(groups[0])
    metrics = dict(zip(("reward/low", "reward/high"), _bootstrap(groups), strict=True))
    failures = [sum(reward is None or reward < pass_reward - _ROUNDING for reward in group) for group in groups]
    for k in sorted({*(2**power for power in range(samples.bit_length())), samples}):
        # The unbiased estimator of Chen et al. (2021): the share of all choices of k samples that hold a pass.
        share = fmean(1 - math.comb(failed, k) / math.comb(samples, k) for failed in failures)
        low, high = _wilson(share, len(groups))
        metrics |= {f"pass@{k}": share, f"pass@{k}/low": low, f"pass@{k}/high": high}
    return metrics


def _wilson(share: float, count: int) -> tuple[float, float]:
    """Unlike a bootstrap's, it has a width where no prompt passes, or all do."""
    pull = _Z**2 / count
    middle, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(min((middle - half) / (1 + pull), share), 0.0), min(max((middle + half) / (1 + pull), share), 1.0)


def _bootstrap(groups: Groups) -> list[float]:
    """Of the scored samples' mean. Whole prompts are drawn, since one prompt's samples are alike."""
    import numpy

    scored = [own for group in groups if (own := [reward for reward in group if reward is not None])]
    if len(scored) < 2:
        return [math.nan, math.nan]
    sums, counts = numpy.array(list(map(sum, scored))), numpy.array(list(map(len, scored)))
    random = numpy.random.default_rng(0)
    draws = (random.integers(len(scored), size=len(scored)) for _ in range(_RESAMPLES))
    means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    return list(map(float, numpy.quantile(means, [0.025, 0.975])))
