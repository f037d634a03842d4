"""Excel workbooks. Each cell becomes text, as it would in a CSV file."""

import contextlib
import datetime
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_trainer.data.formats.headers import HEADER_WITHIN, find_header
from rl_trainer.data.formats.tables import Lines

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 1 << 30
MAX_CELLS = 50_000_000


def sheet_lines(path: Path, name: str | None, config: DataConfig) -> Lines:
    """The rows of the sheet with this name, or of the only one that holds data."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ConfigError(f"{path} unpacks to more than the limit of 1 GiB. Save it as CSV or Parquet.")
            # Libraries that write formulas ask for this, and store 0 or nothing in place of their results.
            computed = b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml")
        with _open(path, results=False) as book:
            yield from _lines(path, _choose(book, path, name, config), computed)
    except (ConfigError, OSError):
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip and XML libraries do.
        raise ConfigError(f"{path} is not a readable Excel workbook, or has a password: {error}") from None


def _open(path: Path, *, results: bool) -> contextlib.closing[Any]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        book = openpyxl.load_workbook(path, read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state a wrong size, which would cut rows off.
    return contextlib.closing(book)


def _choose(book: Any, path: Path, name: str | None, config: DataConfig) -> Any:
    if name:
        sheets = [sheet for sheet in book.worksheets if sheet.title.strip().lower() == name.strip().lower()]
    else:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = [s for s in visible if any(v is not None for row in s.values for v in row)] or book.worksheets[:1]
        tables = [sheet for sheet in sheets if _has_header(sheet, config)] if len(sheets) > 1 else []
        if len(tables) == 1:
            log.warning("%s: only the sheet %r is read. No other names a prompt or answer.", path, tables[0].title)
            sheets = tables
    if len(sheets) != 1:
        problem = f"has no sheet {name!r}" if name else "has data on several sheets"
        titles = [sheet.title for sheet in sheets or book.worksheets]
        raise ConfigError(f"{path} {problem}. Name one of {', '.join(titles)}, as in {path.name}@{titles[0]}.")
    return sheets[0]


def _has_header(sheet: Any, config: DataConfig) -> bool:
    texts = (["" if value is None else str(value) for value in row] for row in sheet.values)
    head = list(itertools.islice(filter(any, texts), HEADER_WITHIN))
    return bool(head) and find_header(head, config, ragged=True).known > 0


def _merged_downward(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """For each row where merged cells begin: their first column, counted from 0, and their last row."""
    from openpyxl.utils import range_boundaries

    # A sheet that is read row by row doesn't offer them, since its XML lists them after the rows.
    with sheet._get_source() as source:
        ranges = re.findall(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""", source.read())
    merged: dict[int, list[tuple[int, int]]] = {}
    for cells in ranges:
        column, first_row, _, last_row = range_boundaries(cells.decode())
        merged.setdefault(first_row, []).append((column - 1, last_row))
    return merged


def _lines(path: Path, sheet: Any, computed: bool) -> Lines:
    def read_results() -> Iterator[tuple[int, Any]]:
        with _open(path, results=True) as book:
            yield from enumerate(book[sheet.title].iter_rows(), 1)

    results, cells = read_results(), 0
    merged = _merged_downward(sheet)
    spanning: list[tuple[int, int, str]] = []  # The column, last row and text of each merged cell from above.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if (cells := cells + len(row)) > MAX_CELLS:
            raise ConfigError(f"{path}, row {number}: the sheet spans more than the limit of {MAX_CELLS:,} cells.")
        if formulas := [index for index, cell in enumerate(row) if cell.data_type == "f"]:
            row = next(found for at, found in results if at == number)
        for cell in (row[index] for index in formulas):
            if not computed or (cell.value is None and cell.data_type != "str"):
                raise ConfigError(
                    f"{path}, cell {cell.coordinate}: this formula has no saved result. "
                    "Open the workbook in a spreadsheet program and save it."
                )
        if errors := [cell for cell in row if cell.data_type == "e"]:
            raise ConfigError(f"{path}, cell {errors[0].coordinate}: it shows the error {errors[0].value}.")
        texts = [_shown(cell) for cell in row]
        spanning = [(column, last_row, text) for column, last_row, text in spanning if last_row >= number]
        for column, _, _ in spanning:
            texts += [""] * (column + 1 - len(texts))
            texts[column] = ""  # Some writers keep a hidden value there.
        has_own_text = any(map(str.strip, texts))
        for column, _, text in spanning:
            texts[column] = text
        spanning += [(column, last, texts[column]) for column, last in merged.get(number, []) if column < len(texts)]
        if has_own_text:
            yield number, texts


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "")


def _number(value: float, form: str) -> str:
    """Zeros, decimals, thousands, percent and units as the format has them; under any other format, the number."""
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    # Colours, locales, padding and the marks around literal text.
    section = re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", form.partition(";")[0])
    if not (match := re.fullmatch(r"([^#0?@.]*)([#,0]*[#0])(?:\.(0*)(#*))?([^#0?@,]*)", section)):
        return plain
    before, whole, fixed, optional, after = match.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        number = abs(Decimal(plain)) * (100 if "%" in re.sub(r'"[^"]*"|\\.', "", form) else 1)
        digits, _, decimals = f"{number:{',' * (',' in whole)}.{len(fixed + optional)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    text = f"{before}{digits.zfill(whole.count('0'))}{'.' * bool(decimals)}{decimals}{after}".strip()
    return f"-{text}" if value < 0 else text
