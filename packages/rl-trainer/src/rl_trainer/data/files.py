"""Readers of data files. Each yields a record with its place in the file, such as "line 3"."""

import json
import re
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import Any

from rl_config import ConfigError
from rl_config.text import decode
from rl_trainer.data.tables import csv_lines, named_rows
from rl_trainer.data.workbooks import sheet_lines

Records = Iterator[tuple[str, Any]]

MAX_ROW_DEPTH = 64
TOO_DEEP = f"a row is nested more than {MAX_ROW_DEPTH} levels deep, which is the limit."


def read_file(path: Path, key: str, known: Set[str], sheet: str | None = None) -> Records:
    """`known` holds the names by which a table's header is found."""
    try:
        if not path.exists():
            raise ConfigError(f"{key}: the file {path} does not exist.")
        if path.is_dir():
            raise ConfigError(f"{key}: {path} is a folder. List the data files themselves.")
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _json(_text(path), path)
            case ".parquet":
                yield from numbered(_parquet(path))
            case ".csv" | ".tsv":
                yield from named_rows(csv_lines(_text(path), path, known), path, "line", known)
            case ".xlsx":
                yield from named_rows(sheet_lines(path, sheet), path, "row", known)
            case _:
                suffixes = ".jsonl, .ndjson, .json, .parquet, .csv, .tsv, .xlsx"
                raise ConfigError(f"{key}: the name of {path} must end in one of {suffixes}.")
    except OSError as error:
        raise ConfigError(f"{key}: can't read {path}: {error.strerror or error}.") from None


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _text(path: Path) -> str:
    text = decode(path.read_bytes(), path)
    if text.startswith("```"):
        raise ConfigError(f"{path}, line 1: a Markdown code fence. Remove the ``` lines around the data.")
    return text


def _json(text: str, path: Path) -> Records:
    """A list or JSON Lines under any suffix: `datasets` and pandas write the latter as .json."""
    if re.match(r"\s*\[", text):
        yield from numbered(_parse(text, path, 1))
        return
    if path.suffix.lower() == ".json" and re.match(r"\s*\{", text) and not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        _parse(text, path, 1)
        raise ConfigError(f'{path} must hold a list of rows, as in [{{"prompt": "..."}}].')
    # str.splitlines would also split at U+2028, which JSON allows inside a string.
    for number, match in enumerate(re.finditer(r"(.*)\n?", text), 1):
        if line := match[1].lstrip("\ufeff").rstrip():  # Joined files have a byte order mark each.
            yield f"line {number}", _parse(line, path, number)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if re.match(r"//|/\*|#", text[error.pos : error.pos + 2]):
            problem += ". JSON has no comments"
        elif re.fullmatch(r".*,\s*[\]}]?", text[max(error.pos - 80, 0) : error.pos + 1], re.DOTALL):
            problem += ". Remove the comma after the last item"
        raise ConfigError(f"{path}, line {line + error.lineno - 1}: not valid JSON: {problem}.") from None
    except RecursionError:
        raise ConfigError(f"{path}, line {line}: {TOO_DEEP}") from None
    except ValueError:
        raise ConfigError(f"{path}, line {line}: a number has more digits than Python reads. Quote it.") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                yield from file.read_row_group(group).to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise ConfigError(f"{path} is not a readable Parquet file: {error}") from None
