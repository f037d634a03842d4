"""Writing so that a kill at any moment leaves the old contents or the new, never a part."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def json_line(value: Any) -> str:
    """Strict JSON: a number that isn't finite becomes null, and an object that JSON lacks becomes its text."""
    return json.dumps(_strict(value), allow_nan=False, default=str) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_lines(path: Path) -> list[Any]:
    """A JSONL file's values, if it exists. A last line that a kill cut short has no line end, and is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(contents)
    sync(draft)
    draft.replace(path)


def write_folder(path: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a hidden folder, which then takes the place of `path`."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        write(draft)
        for entry in [*draft.rglob("*"), draft]:
            sync(entry)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    remove_folder(path)
    draft.rename(path)
    sync(path.parent)


def remove_folder(path: Path) -> None:
    """Renames it first, so that no half-deleted folder keeps the name."""
    if path.exists():
        doomed = path.with_name(f".{path.name}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
