"""A plan's summary as text."""

import itertools
from collections.abc import Mapping
from typing import Any

_LETTERS = {"actor": "A", "critic": "C", "reference": "F", "teacher": "T", "rollout": "R"}


def draw(summary: Mapping[str, Any]) -> str:
    kind, total = {"cpu": "CPU process", "cuda": "GPU"}[summary["device"]], summary["total_devices"]
    where = "in this process" if summary["executor"] == "inline" else "on Ray"
    lines = [
        f"Model: {summary['parameters']:,} parameters"
        + (f", {summary['quantized_parameters']:,} of them in 4 bits." if summary["quantized_parameters"] else "."),
        f"Devices: {total}, each a {kind} with {summary['device_memory_gib']:.3g} GiB, {where}.",
        *(
            f"Replicas of {name}: {count}"
            + (f" ({summary['backends'][name]})." if name in summary["backends"] else ".")
            for name, count in summary["replicas"].items()
            if count
        ),
        *(f"The configuration of {key} can't be read, so its memory isn't counted." for key in summary["uncounted"]),
    ]
    if summary["assumed"]:
        lines.append(f"This machine has no such device, so common values stand for {' and '.join(summary['assumed'])}.")
    return "\n".join([*lines, *summary["notes"], "", *_nodes(summary["nodes"]), "", *_memory(summary)])


def _letter(role: str) -> str:
    """A reward model has its number."""
    return _LETTERS.get(role) or role.rpartition(".")[2]


def _nodes(nodes: list[list[list[str]]]) -> list[str]:
    lines = []
    for devices, alike in itertools.groupby(enumerate(nodes), lambda pair: pair[1]):
        numbers = [number for number, _ in alike]
        cells = " ".join(f"[{''.join(_letter(role) for role in roles) or ' '}]" for roles in devices)
        lines.append(f"node {_span(numbers[0], numbers[-1]):8}{cells}")
    used = dict.fromkeys(role for node in nodes for roles in node for role in roles)
    return [*lines, " " * 13 + (", ".join(f"{_letter(role)}: {role}" for role in used) or "Nothing runs on these.")]


def _memory(summary: Mapping[str, Any]) -> list[str]:
    if not summary["memory"]:
        return []
    names = list(summary["memory"][0]["parts_gib"])
    lines = [
        "Estimated GiB on each device at its fullest, with the longest prompts and responses allowed:",
        f"{'devices':9}{'fullest in':11}" + "".join(f"{name:>12}" for name in [*names, "total"]),
    ]
    for usage in summary["memory"]:
        sizes = "".join(f"{size:12.2f}" for size in [*usage["parts_gib"].values(), usage["peak_gib"]])
        lines.append(f"{_span(*usage['devices']):9}{usage['fullest_in']:11}{sizes}")
    if summary["host_gib"] and summary["device"] != "cpu":
        lines.append(f"For each device that trains, {summary['host_gib']:.1f} GiB more stay in host memory.")
    return [*lines, "", *_time(summary), "", *_verdict(summary)]


def _time(summary: Mapping[str, Any]) -> list[str]:
    seconds = summary["estimated_seconds"]
    parts = ", ".join(f"{name} {_seconds(seconds[name])}" for name in ("sampling", "training") if seconds[name])
    rates = f"{summary['tflops']:.4g} TFLOP/s and {summary['gb_per_second']:.0f} GB/s"
    source = "" if summary["rates_given"] else " For your device's, pass --tflops and --gb-per-second from it."
    return [
        f"Estimated time of such a step, without rewards and syncs: {_seconds(seconds['step'])} or more ({parts}).",
        f"These are the floors of rl bench at {rates}.{source}",
    ]


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _verdict(summary: Mapping[str, Any]) -> list[str]:
    if summary["fits"]:
        return ["It fits."]
    peak = max(usage["peak_gib"] for usage in summary["memory"])
    problem = f"It won't fit: a device needs about {peak:.1f} GiB, and has {summary['device_memory_gib']:.1f}."
    if not summary["remedies"]:
        return [f"{problem} No settings were found with which it would. Choose larger devices or a smaller model.path."]
    remedies = zip(summary["remedies"], summary["remedy_costs"], strict=True)
    return [
        f"{problem} It would with any one of these lines:",
        *(f"  {overrides}  # {cost}" if cost else f"  {overrides}" for overrides, cost in remedies),
    ]


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
