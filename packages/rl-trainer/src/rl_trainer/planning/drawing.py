"""A plan's summary as text."""

import itertools
from collections.abc import Mapping
from typing import Any

from rl_config import sampler_capabilities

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
    return "\n".join([*lines, "", *_nodes(summary["nodes"]), "", *_memory(summary)])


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
    return [*lines, "", _verdict(summary)]


def _verdict(summary: Mapping[str, Any]) -> str:
    if summary["fits"]:
        return "It fits."
    peak = max(usage["peak_gib"] for usage in summary["memory"])
    problem = f"It won't fit: a device needs about {peak:.1f} GiB, and has {summary['device_memory_gib']:.1f}."
    sampler = summary["backends"].get("rollout")
    too_large = 2 * (summary["parameters"] - summary["quantized_parameters"]) > summary["device_memory_gib"] * 2**30
    if sampler and too_large and not sampler_capabilities(sampler).splits_replicas:
        return (
            f"{problem} Each sampler holds the whole model. Split it with rollout.parallel.tensor, on vLLM. "
            "On one device, model.lora.rank=16 model.quantization=nf4 holds it in 4 bits."
        )
    if not summary["remedies"]:
        return f"{problem} Lower {' or '.join(summary['length_keys'])}, or choose a smaller model.path."
    return f"{problem} It would with {' or with '.join(summary['remedies'])}."


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
