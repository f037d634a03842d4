"""What the page shows of a run: an excerpt of bounded size, from files that may be half written or gone."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from rl_config import Config
from rl_trainer.run.best import best_of
from rl_trainer.run.files import flatten, read_objects, read_settings, safe_records
from rl_trainer.run.identity import flatten_config
from rl_trainer.run.logs import WARNINGS
from rl_trainer.run.origin import read_origin

_POINTS, _CURVES, _WARNINGS = 250, 100, 50
_SOURCES, _OF_A_SOURCE = 12, ("reward", "loss", "signal")
_FILES = {"samples": 8, "validation": 4}
_GROUPS, _SAMPLES, _TURNS, _CHARACTERS = 12, 16, 24, 4000
_BYTES_OF_A_FILE = 80_000

Json = dict[str, Any]


def describe_runs(runs: Sequence[Path]) -> list[Json]:
    settings, defaults = [dict(flatten(read_settings(run))) for run in runs], flatten_config(Config())
    shown = dict.fromkeys(key for flat in settings for key, value in flat.items() if value != defaults.get(key))
    # As many folders of each path as tell the runs apart.
    depth = next(n for n in range(1, 4096) if len({run.parts[-n:] for run in runs}) == len(runs))
    return [
        {
            "name": "/".join(run.parts[-depth:]),
            **{key: flat.get(key) for key in ("model.path", "algorithm.name", "trainer.steps", "trainer.mode")},
            "settings": {key: _text(flat.get(key), 400) for key in shown if key != "trainer.output_dir"},
            **_curves(run),
            "best": _best(run),
            "edits": [edit["first_step"] for edit in read_origin(run)["edits"]],
            "warnings": _warnings(run),
            "batches": [batch for kind in _FILES for batch in _batches(run, kind)],
        }
        for run, flat in zip(runs, settings, strict=True)
    ]


def _best(run: Path) -> Json | None:
    best = best_of(run, [line for line in read_objects(run / "metrics.jsonl") if _is_number(line.get("step"))])
    return best._asdict() | {"base_wins": best.base_wins} if best else None


def _warnings(run: Path) -> list[Json]:
    """The first ones, and the last ones, where an error would be."""
    lines = list(read_objects(run / WARNINGS))
    del lines[_WARNINGS // 2 : -_WARNINGS // 2]
    return [
        {"step": line.get("step"), "level": line.get("level"), "message": _text(line.get("message"), _CHARACTERS // 2)}
        for line in lines
    ]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _curves(run: Path) -> Json:
    found: dict[str, list[tuple[int, float]]] = defaultdict(list)
    last = 0
    for line in read_objects(run / "metrics.jsonl"):
        if _is_number(step := line.pop("step", None)):
            last = step
            for name in filter(lambda name: _is_number(line[name]), line):
                found[name].append((step, line[name]))
    sources = _sources(found)
    main = {f"{split}/{name}/{curve}" for name in sources for split in ("train", "val") for curve in _OF_A_SOURCE}
    # Those of single sources, which may be thousands, are the first to go.
    kept = sorted(found, key=lambda name: (1 if name in main else name.count("/"), name in main, name))[:_CURVES]
    return {
        "step": last,
        "sources": [{"name": name, "share": share} for name, share in sources.items()],
        "curves": {name: _thinned(found[name]) for name in kept},
        "curves_left_out": len(found) - len(kept),
        "seconds": {name: sum(value for _, value in found[name]) for name in kept if name.startswith("time/")},
    }


def _sources(curves: Mapping[str, list[tuple[int, float]]]) -> dict[str, float]:
    """The sources that were trained on most, and then those that were only validated, with their shares of prompts."""
    prompts: dict[str, float] = {}
    for name, points in curves.items():
        if found := re.fullmatch(r"train/(.+)/prompts", name):
            prompts[found[1]] = sum(count for _, count in points)
        elif found := re.fullmatch(r"val/(.+)/(scored|loss)", name):
            prompts.setdefault(found[1], 0)
    total = sum(prompts.values()) or 1
    return {name: prompts[name] / total for name in sorted(prompts, key=lambda name: -prompts[name])[:_SOURCES]}


def _thinned(points: list[tuple[int, float]]) -> list[Sequence[float]]:
    """A curve with few enough points to draw. The first and the last step are never merged with others.

    A point is `[step, value]`, or for several steps `[step, mean, lowest, highest]`.
    """
    thinned: list[Sequence[float]] = []
    for part in [points[:1], *batched(points[1:-1], math.ceil(len(points) / _POINTS)), points[1:][-1:]]:
        if values := [value for _, value in part]:
            numbers = [sum(value / len(values) for value in values), *(min(values), max(values)) * (len(values) > 1)]
            thinned.append([part[len(part) // 2][0], *(float(f"{number:.5g}") for number in numbers)])
    return thinned


def _spread[T](items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count`, evenly from the first to the last."""
    return items if len(items) <= count else [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)]


def _batches(run: Path, kind: str) -> Iterator[Json]:
    files = {int(file.stem[5:]): file for file in (run / kind).glob("step-*.jsonl") if file.stem[5:].isdecimal()}
    for step in _spread(sorted(files), _FILES[kind]):
        groups, size = [], 0
        for records in _first_groups(files[step]):
            groups.append(_group(safe_records(records)))
            if (size := size + len(json.dumps(groups[-1]))) > _BYTES_OF_A_FILE:
                break
        if groups:
            yield {"kind": kind, "step": step, "groups": groups}


def _first_groups(file: Path) -> list[list[Json]]:
    """The sources take turns, since a validation has one after the other."""
    by_source: dict[str, list[list[Json]]] = {}
    for _, records in groupby(read_objects(file), lambda record: record.get("group")):
        group = list(records)
        members = by_source.setdefault(str(group[0].get("source")), [])
        if len(members) < _GROUPS:
            members.append(group)
        if len(by_source) == _GROUPS or (len(members) == _GROUPS and not group[0].get("source")):
            break
    return list(islice(filter(None, chain(*zip_longest(*by_source.values()))), _GROUPS))


def _group(records: list[Json]) -> Json:
    first = records[0]
    records = sorted(records, key=lambda record: -record["reward"] if _is_number(record.get("reward")) else math.inf)
    return {
        "source": _text(first.get("source"), 80),
        "prompt": _turns(first.get("prompt"), "user"),
        "answer": _text(first.get("answer"), _CHARACTERS // 4),
        "size": len(records),
        "samples": [
            {
                **{key: record.get(key) for key in ("reward", "tokens", "finish_reason", "kept")},
                "metrics": {name[:40]: value for name, value in islice((record.get("metrics") or {}).items(), 8)},
                "error": _text(record.get("error"), 400),
                "turns": _turns(record.get("messages") or record.get("completion"), "assistant"),
            }
            for record in _spread(records, _SAMPLES)
        ],
    }


def _turns(messages: Any, role: str) -> list[tuple[str, str]]:
    """Who spoke, and what. A tool call is a turn of its own."""
    turns: list[tuple[str, Any]] = []
    for message in messages if isinstance(messages, list) else [{"role": role, "content": messages}]:
        content, calls = message.get("content"), message.get("tool_calls") or []
        if isinstance(content, list):
            parts = (p.get("text") or f"[{p.get('type')}]" if isinstance(p, dict) else p for p in content)
            content = "".join(map(str, parts))
        if content or not calls:
            turns.append((_text(message.get("role"), 20), content))
        for call in (call.get("function", call) for call in calls):
            turns.append(("call", f"{call.get('name')}({_text(call.get('arguments'), _CHARACTERS)})"))
    if len(turns) > _TURNS:
        turns[_TURNS // 2 : -_TURNS // 2] = [("", f"[{len(turns) - _TURNS} turns left out]")]
    return [(who, _text(text, _CHARACTERS // len(turns))) for who, text in turns]


def _text(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if value is not None else ""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
    return re.sub("[\ud800-\udfff]", "\ufffd", text)  # Half a surrogate pair is no text to a browser.
