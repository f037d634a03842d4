"""The metrics of a step, as a line of `metrics.jsonl` holds them."""

from collections.abc import Mapping
from typing import Any

Metrics = dict[str, float]


def was_scored(line: Mapping[str, Any], metric: str = "val/reward") -> bool:
    """Whether a line of `metrics.jsonl` has `metric`, from a validation of which at most half is unscored.

    For the metric of one data source, that source's samples count.
    """
    if line.get(metric) is None:
        return False
    prefix = metric
    while prefix := prefix.rpartition("/")[0]:
        scored, failed, unscored = (line.get(f"{prefix}/{name}") for name in ("scored", "failed", "unscored"))
        if scored is not None and failed is not None and unscored is not None:
            return bool(unscored <= scored + failed)
    return True
