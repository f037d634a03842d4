"""Data sets on the Hugging Face hub.

`datasets` finds a set's files. CSV and JSON ones then go to the readers of local files, because `datasets` would guess
a type for each column: 007 would become 7.0, and NA a null.
"""

import contextlib
import io
import json
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from rl_config import ConfigError, DataConfig, HubDataset
from rl_trainer.data.formats.arrow import dataset_rows, table_rows
from rl_trainer.data.formats.files import Records, numbered, read_text, text_records

_TEXT_FORMATS = ("csv", "json")
# What a set's card may say about its files, where our readers can't see it from the file.
_CSV_LAYOUT = (
    *("names", "header", "usecols", "skiprows", "skipfooter", "nrows", "comment"),
    *("quotechar", "quoting", "escapechar", "doublequote"),
)


class _TextFiles(TypedDict):
    """The downloaded files of one subset."""

    format: str
    options: dict[str, Any]
    """The card's settings that differ from the defaults."""
    splits: dict[str, list[tuple[str, str]]]
    """Each file's name on the hub, and its path here."""


def read_hub(dataset: HubDataset, source: str, key: str, config: DataConfig) -> Iterable[tuple[str, Any]]:
    """The records of the split that `source` names, or of the one that suits the setting `key`."""
    import datasets

    try:
        if files := _text_files(dataset):
            return _text_rows(files, dataset.split or _default_split(files["splits"], source, key), source, config)
        loaded = datasets.load_dataset(dataset.name, dataset.subset, split=dataset.split)
    except ConfigError:
        raise
    except Exception as error:  # Its errors for network, access, subset and split share no narrower base.
        if _has_unknown_feature(error):
            raise ConfigError(
                f"{key}: {source} has a type of column that datasets {datasets.__version__} can't read. Upgrade it "
                "with `pip install --upgrade datasets`, which does no harm to the veomni extra that may hold it back. "
                "Or download the set's files, and name those."
            ) from None
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise ConfigError(
            f"{key}: {source} is not a local file, and can't be loaded from the hub: {reason}. "
            "A hub data set is written owner/name:split or owner/name:subset:split."
        ) from None
    split = loaded if dataset.split else loaded[_default_split(loaded, source, key)]
    if _has_guessed_types(split):
        raise ConfigError(
            f"{key}: the hub can't be reached, and of {source} only a converted copy is cached, in which 007 may have "
            "become 7.0. Run once with the hub in reach, or name the set's files as local ones."
        )
    if "Image(" in repr(split.features):  # They stay the bytes of their files. `datasets` would make pixels of them.
        return numbered(row for table in split.with_format("arrow").iter(256) for row in table_rows(table))
    return numbered(dataset_rows(split))


def _has_unknown_feature(error: BaseException | None) -> bool:
    """The error's class and text depend on the version and the feature, but it is always raised in one function."""
    while error:
        if any(frame.f_code.co_name == "generate_from_dict" for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        error = error.__cause__
    return False


def _default_split(splits: Iterable[str], source: str, key: str) -> str:
    wanted = ["train"] if key == "data.train" else ["validation", "test"]
    for split in wanted:
        if split in splits:
            return split
    raise ConfigError(
        f"{key}: {source} has no split {' or '.join(wanted)}, only {', '.join(splits)}. Name one as {source}:SPLIT."
    )


def _text_files(dataset: HubDataset) -> _TextFiles | None:
    """Downloads a set of CSV or JSON files, or without the hub finds its earlier download. None for any other set."""
    import datasets

    record = Path(datasets.config.HF_DATASETS_CACHE, "rl-stack", dataset.name, f"{quote(dataset.subset or '_')}.json")
    try:
        builder = datasets.load_dataset_builder(dataset.name, dataset.subset)
    except ConnectionError:
        if files := _recorded(record):
            return files
        raise
    if builder.name == "cache":  # The hub can't be reached, but `datasets` has loaded the set before.
        return _recorded(record) or _left_by_datasets(dataset, builder)
    files = _download(builder)
    with contextlib.suppress(OSError):  # A read-only cache.
        if files:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(files), encoding="utf-8")
        else:
            record.unlink(missing_ok=True)
    return files


def _recorded(record: Path) -> _TextFiles | None:
    try:
        files: _TextFiles = json.loads(record.read_bytes())
    except (OSError, ValueError):
        return None
    return files if all(Path(path).exists() for split in files["splits"].values() for _, path in split) else None


def _left_by_datasets(dataset: HubDataset, cached: Any) -> _TextFiles | None:
    """The files from which `datasets` made its converted copy, if the hub's cache still has them."""
    import datasets
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshot = Path(HF_HUB_CACHE, f"datasets--{dataset.name.replace('/', '--')}", "snapshots", cached.hash)
    if cached.info.builder_name not in _TEXT_FORMATS or not snapshot.is_dir():
        return None
    try:
        return _download(datasets.load_dataset_builder(str(snapshot), dataset.subset))
    except (OSError, ValueError):
        return None


def _download(builder: Any) -> _TextFiles | None:
    import datasets

    if builder.name not in _TEXT_FORMATS:
        return None
    settings, defaults = builder.config, type(builder.config)()
    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(extract_compressed_file=False))
    splits = {}
    for split, urls in settings.data_files.items():
        unpacked = zip(urls, manager.download_and_extract(list(urls)), strict=True)
        splits[str(split)] = [(Path(url).name, str(file)) for url, path in unpacked for file in _files_in(Path(path))]
    names = ("field", "encoding") if builder.name == "json" else ("sep", "encoding", *_CSV_LAYOUT)
    options = {name: getattr(settings, name) for name in names if getattr(settings, name) != getattr(defaults, name)}
    return {"format": builder.name, "options": options, "splits": splits}


def _files_in(path: Path) -> list[Path]:
    """The file itself, or those of an unpacked archive that aren't hidden."""
    if not path.is_dir():
        return [path]
    files = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [file for file in files if not any(part.startswith((".", "__")) for part in file.relative_to(path).parts)]


def _text_rows(files: _TextFiles, expression: str, source: str, config: DataConfig) -> list[tuple[str, Any]]:
    """The rows of a split expression, such as `train[:10%]+test`."""
    import datasets

    if expression == "all":
        expression = "+".join(files["splits"])
    rows: dict[str, list[tuple[str, Any]]] = {}
    for split in (part.partition("[")[0] for part in expression.split("+")):
        if split not in files["splits"]:
            raise ValueError(f"it has no split {split}, only {', '.join(files['splits'])}")
        rows[split] = [
            (f"{name}, {place}", record)
            for name, path in files["splits"][split]
            for place, record in _records(Path(path), f"{source}, {name}", files, config)
        ]
    parts = datasets.ReadInstruction.from_spec(expression).to_absolute({split: len(rows[split]) for split in rows})
    return [row for part in parts for row in rows[part.splitname][part.from_ : part.to]]


def _records(path: Path, name: str, files: _TextFiles, config: DataConfig) -> Records:
    options = dict(files["options"])
    encoding = options.pop("encoding", None)
    text = read_text(path, name, DataConfig(encoding=encoding) if encoding else config)
    if files["format"] == "json":
        if "field" in options:
            return numbered(json.loads(text)[options["field"]])
        return text_records(text, name, ".json" if re.search(r"\.json(\.|$)", name) else ".jsonl", config)
    if options.keys() <= {"sep"} and options.get("sep", ",") in (",", ";", "\t", "|"):
        return text_records(text, name, ".tsv" if options.get("sep") == "\t" else ".csv", config)

    import pandas

    return numbered(pandas.read_csv(io.StringIO(text), dtype=str, na_filter=False, **options).to_dict("records"))


def _has_guessed_types(split: Any) -> bool:
    """Whether `datasets` made this split from text files, and may have changed a value on the way."""
    if split.info.builder_name == "json":
        return bool(re.search(r"Value\((dtype=)?'(float|timestamp)", repr(split.features)))
    if split.info.builder_name == "csv":
        return any("string" not in str(column.type) or column.null_count for column in split.data.columns)
    return False
