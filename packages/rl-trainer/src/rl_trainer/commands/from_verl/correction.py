"""Converts verl's rollout correction: its importance weights, and the masks that it calls rejection sampling."""

from typing import Any

from rl_trainer.commands.from_verl.state import Conversion
from rl_trainer.commands.from_verl.tables import Key

_SECTION = "algorithm.rollout_correction."
_LEVELS = {"token": "token", "seq_sum": "seq-sum", "seq_mean": "seq-mean", "seq_max": "seq-any"}
_MEASURES = {"k1": "ratio", "k2": "k2", "k3": "k3"}


def convert_correction(run: Conversion) -> None:
    if masks := [*_convert_weights(run), *_rejection_masks(run)]:
        run.ours["algorithm.gap_masks"] = masks


def _convert_weights(run: Conversion) -> list[dict[str, Any]]:
    """Sets the cap. With two bounds (IcePop) verl drops a weight beyond them, and this returns the mask for that."""
    correction, key = run.setting("algorithm.correction"), f"{_SECTION}rollout_is_threshold"
    if correction == "auto":
        return []
    if not isinstance(threshold := run.get(key), str):
        run.carry({key: Key("algorithm.correction_cap", 2.0)})
        return []
    try:
        low, high = _bounds(threshold)
    except ValueError as error:
        run.refuse(key, str(error))
        return []
    run.ours["algorithm.correction_cap"] = high
    if low is None:
        return []
    return [{"level": "token" if correction == "token" else "seq-sum", "measure": "ratio", "low": low, "high": high}]


def _rejection_masks(run: Conversion) -> list[dict[str, Any]]:
    keys = f"{_SECTION}rollout_rs", f"{_SECTION}rollout_rs_threshold"
    if not (names := list(dict.fromkeys(_items(run.get(keys[0]))))):
        return []
    thresholds = _items(run.get(keys[1]))
    if len(thresholds) == 1:
        thresholds *= len(names)
    try:
        if len(thresholds) != len(names):
            raise ValueError("rollout_rs_threshold must have one entry, or one for each of rollout_rs")
        return [_mask(name, threshold) for name, threshold in zip(names, thresholds, strict=True)]
    except ValueError as error:
        for key in keys:
            run.refuse(key, f"{error}. Set algorithm.gap_masks")
        return []


def _mask(name: str, threshold: str) -> dict[str, Any]:
    level, _, measure = name.rpartition("_")
    if level not in _LEVELS or measure not in _MEASURES:
        raise ValueError(f"{name} is none of verl's options, such as token_k1 or seq_mean_k3")
    low, high = _bounds(threshold)
    mask = {"level": _LEVELS[level], "measure": _MEASURES[measure]}
    if low is None:
        return mask | {"high": high}
    if measure != "k1":
        raise ValueError(f"{name} takes one bound, not {threshold}")
    # verl's k1 bounds the sampler's probability over the trainer's, which is the inverse of our ratio.
    return mask | {"low": 1 / high, "high": 1 / low}


def _items(value: object) -> list[str]:
    """Of a text that verl splits at commas."""
    return [] if value is None else [item.strip() for item in str(value).split(",") if item.strip()]


def _bounds(threshold: str) -> tuple[float | None, float]:
    """From `upper` or `lower_upper`."""
    try:
        bounds = [float(part) for part in threshold.split("_")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2) or min(bounds) <= 0:
        raise ValueError(f"{threshold} should be a positive bound such as 2.0, or two as in 0.5_2.0")
    return bounds[0] if len(bounds) == 2 else None, bounds[-1]
