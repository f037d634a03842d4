"""Keeps token ids between starts. Whatever goes wrong here is only a miss."""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_FILES_KEPT = 16


def checksum(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for batch in itertools.batched(values, 64):
        digest.update(json.dumps(batch, default=_stand_in, skipkeys=True).encode())
    return digest.hexdigest()


def _stand_in(value: object) -> str:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    text = str(value.tolist() if hasattr(value, "tolist") else value)
    # An address, or a set's order, differs each time.
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


def load(key: str) -> "array[int] | None":
    with contextlib.suppress(OSError, RuntimeError):
        file = _folder() / key
        data = memoryview(file.read_bytes())
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            numbers = array("I")
            numbers.frombytes(data[32:])
            with contextlib.suppress(OSError):
                os.utime(file)
            return numbers
    return None


def store(key: str, numbers: "array[int]") -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (folder := _folder()).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete_on_close=False) as file:
            file.write(hashlib.sha256(numbers).digest())
            file.write(numbers)
            file.close()
            os.replace(file.name, folder / key)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_FILES_KEPT]:
            old.unlink()


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rl-stack", "prompts")
