"""Gives an exported model the files of its source, other than the weights."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_config import ModelConfig
from rl_controller.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    TOKENIZER_PATTERNS,
    WEIGHT_PATTERNS,
    base_of,
    holder_of,
    matches,
    source_folder,
)

_MODEL_PATTERNS = (
    *TOKENIZER_PATTERNS,
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "additional_chat_templates",
    *(f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "*processing")),
    "LICEN[CS]E*",
    "NOTICE*",
    "README.md",
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def copy_files(model: ModelConfig, folder: Path) -> None:
    """Copies all that isn't hidden, holds no weights and belongs to no earlier adapter.

    Of an adapter folder these are its base's, but for a tokenizer of its own.
    """
    base = base_of(model)
    _copy_folder(source_folder(base), folder)
    if (holder := holder_of(model, "tokenizer_config.json")) != base:
        for file in [file for file in folder.iterdir() if matches(file.name, TOKENIZER_PATTERNS)]:
            file.unlink()
        for file in [file for file in source_folder(holder).iterdir() if matches(file.name, TOKENIZER_PATTERNS)]:
            shutil.copyfile(file, folder / file.name)


def _copy_folder(source: Path, folder: Path) -> None:
    source, folder = source.resolve(), folder.resolve()
    if source == folder:
        return
    # A folder that also holds the export or a run is a project's, whose other files may be private.
    has_run = any(file.with_name("config.yaml").is_file() for file in source.rglob("run.json"))
    wanted = _MODEL_PATTERNS if has_run or folder.is_relative_to(source) else ("*",)
    for entry in sorted(source.iterdir()):
        if matches(entry.name, wanted) and entry.name not in (ADAPTER_FOLDER, ADAPTER_CONFIG):
            for file in _files(entry):
                target = folder / file.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                shutil.copyfile(file, target)


def write_config(model: ModelConfig, folder: Path, dtype: str, changes: Mapping[str, Any] | None = None) -> None:
    """The source's `config.json`, for unquantized weights that are to load in `dtype`.

    transformers would write it in the form of its own version, from which older readers take wrong defaults.
    """
    original = (source_folder(base_of(model)) / "config.json").read_bytes()
    config = json.loads(original) | dict(changes or {})
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    for part in parts:
        for key in ("quantization_config", "compression_config"):
            if part.get(key):
                del part[key]
    for part, key in [(part, key) for part in parts for key in _DTYPE_KEYS if part.get(key)] or [(config, "dtype")]:
        part[key] = dtype
    (folder / "config.json").unlink(missing_ok=True)
    if config == json.loads(original):
        (folder / "config.json").write_bytes(original)
    else:
        write_json(folder / "config.json", config)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _files(entry: Path) -> Iterator[Path]:
    if entry.name.startswith((".", "__pycache__")) and entry.name != ".gitattributes":
        return
    if entry.is_file() and not matches(entry.name, WEIGHT_PATTERNS):
        yield entry
    elif entry.is_dir() and not entry.is_symlink():
        inner = sorted(entry.iterdir())
        # Otherwise it is a checkpoint, a conversion or a run, which the new weights outdate.
        if not any(matches(own.name, (*WEIGHT_PATTERNS, "run.json")) for own in inner):
            for own in inner:
                yield from _files(own)
