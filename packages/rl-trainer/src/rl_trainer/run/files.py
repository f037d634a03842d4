"""Reads and writes a run's files, so that a kill at any moment leaves the old contents or the new, never a part."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_config import ConfigError
from rl_config.storage import read_file, without_secrets
from rl_config.support.redaction import redacted, without_keys

_ENCODER = json.JSONEncoder(allow_nan=False, default=str)
_AS_THEY_ARE = {str, int, bool, type(None)}


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def json_line(value: Any) -> str:
    """Strict JSON: a number that isn't finite becomes null, and an object that JSON lacks becomes its text."""
    return _ENCODER.encode(_strict(value)) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, dict | Mapping):
        return {str(key): item if type(item) in _AS_THEY_ARE else _strict(item) for key, item in value.items()}
    return value


def read_lines(path: Path) -> list[Any]:
    """A JSONL file's values, if it exists. A last line that a kill cut short has no line end, and is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def read_objects(path: Path) -> Iterator[dict[str, Any]]:
    """The objects that can be read from a JSONL file, which may be half written or gone."""
    with contextlib.suppress(OSError), path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                if isinstance(value := json.loads(line), dict):
                    yield value


def read_settings(run: Path) -> dict[str, Any]:
    """Those of `config.yaml`, if any. Unchecked, since the run's backend or version may not be installed here."""
    with contextlib.suppress(ConfigError):
        if isinstance(tree := read_file(run / "config.yaml"), dict):
            return without_secrets(tree)
    return {}


def flatten(tree: Mapping[str, Any], prefix: str = "", without: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """Each value below the mappings with its dotted key. A list of mappings is opened too, by number."""
    for name, value in tree.items():
        if (key := f"{prefix}{name}") in without:
            continue
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        yield from flatten(value, f"{key}.", without) if isinstance(value, dict) else [(key, value)]


def safe_records(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The lines of a samples file without secrets, which an error or a tool's result may quote."""
    safe = without_keys([dict(record) for record in records])
    for record in safe:
        if record.get("error"):
            record["error"] = redacted(str(record["error"]))
    return safe


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    _write_pieces(path, (json_line(record).encode() for record in safe_records(records)))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, contents: bytes) -> None:
    _write_pieces(path, [contents])


def _write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("wb", buffering=2**20) as file:
        file.writelines(pieces)
    sync(draft)
    draft.replace(path)


def write_folder(path: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a hidden folder, which then takes the place of `path`, or of what `path` links to."""
    path = path.resolve() if path.is_symlink() else path
    draft, old = (path.with_name(f".{path.name}.{state}") for state in ("partial", "replaced"))
    if old.exists() and not path.exists():
        old.rename(path)  # A kill came between the two renames below.
    delete(draft)
    delete(old)
    draft.mkdir(parents=True)
    try:
        write(draft)
        for entry in [*draft.rglob("*"), draft]:
            if not entry.is_symlink() and (entry.is_file() or entry.is_dir()):
                sync(entry)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if path.exists():
        path.rename(old)
    draft.rename(path)
    sync(path.parent)
    delete(old)


def remove_folder(path: Path) -> None:
    """Renames it first, so that no half-deleted folder keeps the name. Of a link, only the link goes."""
    if os.path.lexists(path):
        delete(doomed := path.with_name(f".{path.name}.removed"))
        delete(path.rename(doomed))


def delete(path: Path) -> None:
    """A hidden leftover of ours. On NFS, a file that is open elsewhere holds its folder until a later try."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def trained_lines(history: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl` that are steps and not only a first validation, with NaN for each null."""
    steps = (line for line in history if "time/step" in line)
    return [{name: math.nan if value is None else value for name, value in line.items()} for line in steps]


def has_validation(line: Mapping[str, Any]) -> bool:
    """Whether a line of `metrics.jsonl` has a validation's metrics."""
    return any(name.startswith("val/") for name in line)
