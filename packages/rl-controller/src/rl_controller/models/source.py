"""The files of the model that `model.path` and `model.revision` name, in a folder or on the hub."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import logging
import re
import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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
    """The files from which transformers loads the weights."""
    with loading(model, "weights") as (path, _):
        for whole in ("model.safetensors", "pytorch_model.bin"):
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
    files += weight_files(model)
    with loading(model, "files"), ThreadPoolExecutor(16) as threads:
        return {file.name: checksum[:16] for file, checksum in zip(files, threads.map(_sha256, files), strict=True)}


def exact_dtype(model: ModelConfig) -> Literal["auto", "float32", "bfloat16"]:
    """`model.dtype`; but float32 for a LoRA result, since most of an adapter's update is below one step of bfloat16."""
    if model.dtype == "float32":
        return model.dtype
    with loading(model, "configuration"):
        if not _find(model, f"{ADAPTER_FOLDER}/adapter_config.json"):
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
