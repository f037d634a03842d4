"""The files of the model that `model.path` and `model.revision` name, in a folder or on the hub."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import logging
import os
import re
import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from rl_config import ConfigError, ModelConfig
from rl_controller.models import compat

log = logging.getLogger(__name__)

_FORMATS = "safetensors bin pt pth ckpt distcp gguf ggml h5 keras msgpack npz ot onnx onnx_data* tflite mlmodel nemo"
WEIGHT_PATTERNS = (*(f"*.{suffix}" for suffix in _FORMATS.split()), "*.index.json")
"""Files that hold or list weights, in any format."""
TOKENIZER_PATTERNS = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
ADAPTER_FOLDER = "adapter"
"""Where a LoRA result has its adapter, beside the merged weights."""
ADAPTER_CONFIG = "adapter_config.json"
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")


@contextlib.contextmanager
def loading(model: ModelConfig, part: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives the path and transformers' options, and turns a failure to read `part` into a `ConfigError`."""
    if not model.path:
        raise ConfigError("model.path is required: a Hugging Face model id, or a folder in that format.")
    try:
        yield model.path, {"trust_remote_code": model.trust_remote_code, "revision": model.revision or "main"}
    except ConfigError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"model.path: {model.path} comes with its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        if "torchvision" in str(error).lower() and not find_spec("torchvision"):
            raise ConfigError(
                f"model.path: the {part} of {model.path} needs torchvision, which is not installed. "
                "Install rl-trainer[vision]; in a clone, use `uv run --extra vision rl ...`."
            ) from error
        where = ""
        if not Path(model.path).exists():
            where = ", which is no folder. If it is a model id, check its spelling"
            where += f" and model.revision={model.revision}" if model.revision else ""
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise ConfigError(f"model.path: can't load the {part} of {model.path}{where}. {cause}") from error


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def cached_folder(model: ModelConfig) -> Path | None:
    """A hub model's folder in the cache, if that has its configuration.

    `local_files_only` wouldn't do: the Hub's client still makes a request of its own about once a day.
    """
    path = str(model.path)
    with contextlib.suppress(ValueError):  # It isn't a model id.
        file = None if Path(path).exists() else try_to_load_from_cache(path, "config.json", revision=model.revision)
        if isinstance(file, str):
            return Path(file).parent
    return None


def find_cached_first(model: ModelConfig, name: str) -> Path | None:
    """One of the model's files, if it has it. The Hub is asked unless the cache has the file, or knows it is absent."""
    if Path(str(model.path)).is_dir():
        return file if (file := Path(str(model.path), name)).is_file() else None
    look_up = functools.partial(try_to_load_from_cache, str(model.path), name, revision=model.revision)
    if look_up() is None:
        if found := _find(model, name):
            return Path(found)
        if look_up() is None:
            _say_once(f"The cache has no {name} of {model.path}, and the hub can't be asked for it. It is left out.")
    return Path(cached) if isinstance(cached := look_up(), str) else None


def adapter_settings(model: ModelConfig) -> dict[str, Any]:
    """What `adapter_config.json` says, if the model is a peft adapter alone. Otherwise it is empty."""
    with loading(model, "configuration") as (path, _):
        if Path(path).is_dir():
            whole = any(file for name in _WHOLE_FILES for file in Path(path).glob(f"{name}*"))
        else:
            whole = bool(cached_folder(model) or _find(model, "config.json"))
        if whole or not (file := _find(model, ADAPTER_CONFIG)):
            return {}
    try:
        settings = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ConfigError(f"model.path: {file} is not JSON: {error}.") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("base_model_name_or_path") or None, str):
        raise ConfigError(f"model.path: {file} has no base_model_name_or_path.")
    return settings


def base_of(model: ModelConfig) -> ModelConfig:
    """The model that an adapter folder changes. Any other model is its own base."""
    if not (settings := adapter_settings(model)):
        return model
    base, folder = settings["base_model_name_or_path"], Path(str(model.path))
    # peft stores the path as it was typed, which is relative to wherever that was.
    places = [folder.parent / base, folder / base, Path(base)] if folder.is_dir() else []
    if found := next((place for place in places if (place / "config.json").is_file()), None):
        return replace(model, path=os.path.abspath(found), revision=None)
    if os.path.isabs(base) or base.startswith("."):
        raise ConfigError(
            f"model.path: {model.path} is an adapter for {base}, where there is no model. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to that model's folder or id."
        )
    return replace(model, path=base, revision=settings.get("revision"))


def holder_of(model: ModelConfig, *names: str) -> ModelConfig:
    """The model itself; or its base, if it is an adapter that has none of these files."""
    if not adapter_settings(model):
        return model
    with loading(model, "files"):
        return model if any(_find(model, name) for name in names) else base_of(model)


def adapter_file(model: ModelConfig) -> Path:
    """The file with an adapter's weights."""
    with loading(model, "adapter"):
        if not (file := _find(model, "adapter_model.safetensors") or _find(model, "adapter_model.bin")):
            raise OSError("It has no adapter_model.safetensors.")
    return Path(file)


def source_folder(model: ModelConfig) -> Path:
    """The folder with the model's files. Of a hub model, all but the weights are fetched into it."""
    with loading(model, "files") as (path, _):
        if Path(path).is_dir():
            return Path(path)
        try:
            return Path(snapshot_download(path, revision=model.revision, ignore_patterns=list(WEIGHT_PATTERNS)))
        except LocalEntryNotFoundError:
            # Without the hub, a cache that lacks only such files as the licence still serves.
            if folder := cached_folder(model):
                return folder
            raise


def weight_files(model: ModelConfig) -> list[Path]:
    """The files from which transformers loads the weights; of an adapter, its base's."""
    model = base_of(model)
    with loading(model, "weights") as (path, _):
        for whole in _WHOLE_FILES:
            if file := _find(model, whole):
                return [Path(file)]
            if index := _find(model, f"{whole}.index.json"):
                names = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
                return [Path(str(cached_file(path, name, revision=model.revision))) for name in names]
        raise OSError("It has no model.safetensors.")


def hub_commit(model: ModelConfig) -> str | None:
    """The commit that `model.revision` stands for now; None for a folder."""
    return None if Path(str(model.path)).is_dir() else source_folder(model).name


def content_checksums(model: ModelConfig) -> dict[str, str]:
    """Of the configuration, the tokenizer and the weights, by file name. Every copy of a model has the same."""
    folder, patterns = source_folder(model), ("config.json", *TOKENIZER_PATTERNS)
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and matches(file.name, patterns)]
    settings = adapter_settings(model)
    files += [adapter_file(model)] if settings else weight_files(model)
    with loading(model, "files"), ThreadPoolExecutor(16) as threads:
        checksums = {file.name: digest[:16] for file, digest in zip(files, threads.map(_sha256, files), strict=True)}
    if settings:
        # The base may move, and counts by its own content.
        text = json.dumps(settings | {"base_model_name_or_path": None, "revision": None}, sort_keys=True)
        checksums[ADAPTER_CONFIG] = hashlib.sha256(text.encode()).hexdigest()[:16]
        checksums |= {f"base's {name}": digest for name, digest in content_checksums(base_of(model)).items()}
    return checksums


def is_merged(model: ModelConfig) -> bool:
    """Whether it is a LoRA result, whose weights include an adapter."""
    with loading(model, "configuration"):
        return bool(_find(model, f"{ADAPTER_FOLDER}/{ADAPTER_CONFIG}"))


def exact_dtype(model: ModelConfig) -> Literal["auto", "float32", "bfloat16"]:
    """`model.dtype`; but float32 for a LoRA result, since most of an adapter's update is below one step of bfloat16."""
    if model.dtype == "float32" or not is_merged(base_of(model)):
        return model.dtype
    _say_once("A model has a merged adapter, whose update bfloat16 would round away, so it computes in float32.")
    return "float32"


@functools.cache
def _say_once(message: str) -> None:
    log.warning(message)


def _find(model: ModelConfig, name: str) -> str | None:
    return cached_file(str(model.path), name, revision=model.revision, **compat.NONE_IF_MISSING)


def _sha256(file: Path) -> str:
    # The hub's cache links a large file to a blob that is named by this checksum.
    blob = file.readlink() if file.is_symlink() else file
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
