"""Readers of data files. Each yields a record with its place in the file, such as "line 3"."""

import codecs
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_config.support.text import decode
from rl_trainer.data.formats.arrow import table_rows
from rl_trainer.data.formats.tables import csv_lines, named_rows
from rl_trainer.data.formats.workbooks import sheet_lines

log = logging.getLogger(__name__)

Records = Iterator[tuple[str, Any]]

MAX_ROW_DEPTH = 64
TOO_DEEP = f"a row is nested more than {MAX_ROW_DEPTH} levels deep, which is the limit."
# Valid JSON, in which `\b`, `\f`, `\n`, `\r` and `\t` are control characters. No rest is a word that may start a line.
_BARE_LATEX = re.compile(
    r"\\(?<!\\\\)(?:(?:boxed|begin|binom|bar|bold\w*|text(?:bf|it|rm)?|tilde)(?=\{)|t?frac(?=[{\d])"
    r"|(?:times|theta|beta|bmod|bullet|forall|nabla|notin|rightarrow|rfloor|rceil|triangle|therefore)(?![a-z])"
    r"|neq(?= ?[-\d$])|tan(?=[(^]| [a-zA-Z]\b)|rho(?![a-z])|right(?=[)\]|]))"
)


def read_file(path: Path, key: str, config: DataConfig, sheet: str | None = None) -> Records:
    """The records of a local file. `key` is the setting that names it."""
    try:
        if not path.exists():
            raise ConfigError(f"{key}: the file {path} does not exist.")
        if path.is_dir():
            raise ConfigError(f"{key}: {path} is a folder. List the data files themselves.")
        match suffix := path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json" | ".csv" | ".tsv":
                yield from text_records(read_text(path, path, config), path, suffix, config)
            case ".parquet":
                yield from numbered(_parquet(path))
            case ".xlsx":
                yield from named_rows(sheet_lines(path, sheet, config), path, "row", config)
            case _:
                suffixes = ".jsonl, .ndjson, .json, .parquet, .csv, .tsv, .xlsx"
                raise ConfigError(f"{key}: the name of {path} must end in one of {suffixes}.")
    except OSError as error:
        raise ConfigError(f"{key}: can't read {path}: {error.strerror or error}.") from None


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def read_text(path: Path, name: object, config: DataConfig) -> str:
    """A data file's text. `data.encoding` is for the files that aren't Unicode, so one run can have both kinds."""
    data = path.read_bytes()
    try:
        return decode(data, name, advice="Save it as UTF-8, or name its encoding, as in data.encoding=cp1252.")
    except ConfigError:
        if not config.encoding or data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise
    try:
        return decode(data, name, config.encoding, "Correct data.encoding, or save the file as UTF-8.")
    except LookupError:
        raise ConfigError(f"data.encoding={config.encoding} is no known encoding, such as cp1252 or gbk.") from None


def text_records(text: str, name: object, suffix: str, config: DataConfig) -> Records:
    """The records in the text of a JSON or CSV file."""
    if text.startswith("```"):
        raise ConfigError(f"{name}, line 1: a Markdown code fence. Remove the ``` lines around the data.")
    if suffix in (".csv", ".tsv"):
        return named_rows(csv_lines(text, name, config, tabs=suffix == ".tsv"), name, "line", config)
    _check_backslashes(text, name)
    return _json(text, name, suffix)


def _check_backslashes(text: str, name: object) -> None:
    """Refuses LaTeX that was typed into JSON as it is. A file that doubles other backslashes is only damaged."""
    if not (found := _BARE_LATEX.search(text)):
        return
    line = text.count("\n", 0, found.start()) + 1
    problem = (
        f"{name}, line {line}: JSON reads the {found[0][:2]} of {found[0]} as a control character. "
        f"Double each backslash of LaTeX, as in \\{found[0]}."
    )
    if "\\\\" not in text:
        raise ConfigError(problem)
    log.warning("%s", problem)


def _json(text: str, name: object, suffix: str) -> Records:
    """A list or JSON Lines under any suffix: `datasets` and pandas write the latter as .json."""
    if re.match(r"\s*\[", text):
        yield from numbered(_parse(text, name, 1))
        return
    if suffix == ".json" and re.match(r"\s*\{", text) and not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        _parse(text, name, 1)
        raise ConfigError(f'{name} must hold a list of rows, as in [{{"prompt": "..."}}].')
    # str.splitlines would also split at U+2028, which JSON allows inside a string.
    for number, match in enumerate(re.finditer(r"(.*)\n?", text), 1):
        if line := match[1].lstrip("\ufeff").rstrip():  # Joined files have a byte order mark each.
            yield f"line {number}", _parse(line, name, number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raises a `KeyError` for a key that stands twice with two values, of which JSON would keep only the last."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value != result[key]:
                raise KeyError(key)
    return result


# One for all lines: given a hook, `json.loads` would build another for each.
_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parse(text: str, name: object, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except KeyError as error:
        where = f"line {line}" if "\n" not in text.strip() else "in one of its rows"
        raise ConfigError(f"{name}, {where}: the key {error} stands twice. Keep one, or give a list.") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if re.match(r"//|/\*|#", text[error.pos : error.pos + 2]):
            problem += ". JSON has no comments"
        elif error.msg.startswith("Invalid \\"):
            problem += ". Double each backslash of LaTeX or of a path"
        elif re.fullmatch(r".*,\s*[\]}]?", text[max(error.pos - 80, 0) : error.pos + 1], re.DOTALL):
            problem += ". Remove the comma after the last item"
        raise ConfigError(f"{name}, line {line + error.lineno - 1}: not valid JSON: {problem}.") from None
    except RecursionError:
        raise ConfigError(f"{name}, line {line}: {TOO_DEEP}") from None
    except ValueError:
        raise ConfigError(f"{name}, line {line}: a number has more digits than Python reads. Quote it.") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                yield from table_rows(file.read_row_group(group))
    except (pyarrow.ArrowException, ValueError) as error:
        raise ConfigError(f"{path} is not a readable Parquet file: {error}") from None
