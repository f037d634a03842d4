"""Tables: finds the separator, names each row's cells, and leaves out the rows that are no data."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Iterator

from rl_config import ConfigError, DataConfig
from rl_trainer.data.columns import PROMPT_COLUMNS, fold
from rl_trainer.data.formats.headers import HEADER_WITHIN, find_header

log = logging.getLogger(__name__)

Line = tuple[int, list[str]]
"""The cells of a row that isn't blank, with the number of the line where it starts."""
Lines = Iterator[Line]

_LONGEST_LABEL = 60
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?totals?( général| general| geral)?|totale|totaal|gesamt(summe|ergebnis)?|summe|razem|итого"
    r"|всего|合计|总计|合計|総計|합계",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"sum|average|avg|mean|count", re.IGNORECASE)
_UNIT = re.compile(r":?-+:?|[(\[][A-Za-z%$€ /]{1,20}[)\]]|str|string|text|int|integer|float|number", re.IGNORECASE)
_COUNT = r"\d+ (?:questions|problems|prompts|rows|items)"
_FIGURE = re.compile(rf"[-+($€£ ]*\d[\d.,' \xa0]*[%)$€£ ]*|{_COUNT}|=(?:SUM|SUBTOTAL|AVERAGE|COUNTA?)\(.*\)")
_LABEL_END = re.compile(rf"(?:[: ]*\(?{_COUNT}\)?)?[: ]*$")


def named_rows(lines: Lines, name: object, unit: str, config: DataConfig) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows of data. A sheet, whose `unit` is "row", doesn't store the blank cells at a row's end."""
    if not (head := list(itertools.islice(lines, HEADER_WITHIN))):
        return
    position = _header_position(head, name, unit, config)
    start, written = head[position]
    header = [cell.strip() for cell in written]
    seen: set[str] = set()
    for column in filter(None, header):
        if column in seen:
            raise ConfigError(f"{name}, {unit} {start}: the header has the column {column!r} twice.")
        seen.add(column)
    if unit == "row":
        _refuse_tall_header(head[position : position + 2], name)
    if len(head) > position + 1 and _describes_columns(head[position + 1][1]):
        log.warning("%s: %s %d describes the columns, and is skipped.", name, unit, head[position + 1][0])
        del head[position + 1]

    names = _plain(written)
    name_set = set(names)
    for number, cells in _without_totals(itertools.chain(head[position + 1 :], lines), name, unit):
        if unit == "line" and len(cells) != len(header):
            raise ConfigError(
                f"{name}, line {number}: {len(cells)} field(s), but the header has {len(header)}. "
                "A field that holds the separator or a line break needs double quotes."
            )
        plain = _plain(cells)
        if plain == names:  # Joined files repeat the header.
            continue
        if set(plain) == name_set:
            raise ConfigError(
                f"{name}, {unit} {number}: a second header, with the columns in another order. "
                "Give each table a file of its own."
            )
        yield f"{unit} {number}", {k: v for k, v in itertools.zip_longest(header, cells, fillvalue="") if k}


def _plain(cells: list[str]) -> list[str]:
    """The cells as a repeated header is compared. Each of several joined files may have a byte order mark."""
    return [cell.strip('\ufeff" ').lower() for cell in cells]


def _header_position(head: list[Line], name: object, unit: str, config: DataConfig) -> int:
    header = find_header([cells for _, cells in head], config, ragged=unit == "row")
    start = head[header.position][0]
    if header.rival is not None:
        raise ConfigError(
            f"{name}: {unit} {head[header.rival][0]} and {unit} {start} could each be the header. "
            "Remove what is above the header, or name the prompt's column with data.prompt_key."
        )
    if header.is_data:
        raise ConfigError(
            f"{name}, {unit} {start}: this looks like data, but should be a header that names the columns. "
            "Add one. If it is the header, name the prompt's column with data.prompt_key."
        )
    if header.position:
        log.warning("%s: %s %d is taken for the header, and what is above it is skipped.", name, unit, start)
    return header.position


def _describes_columns(cells: list[str]) -> bool:
    """Whether the row holds only units, types or dashes, as may stand under a header."""
    filled = list(filter(None, map(str.strip, cells)))
    return len(filled) > 1 and all(map(_UNIT.fullmatch, filled))


def _refuse_tall_header(rows: list[Line], name: object) -> None:
    """A name that is merged over two rows would make the lower one a prompt."""
    if len(rows) < 2 or rows[0][1] == rows[1][1]:
        return
    (start, upper), (_, lower) = rows
    if any(above == below and fold(above) in PROMPT_COLUMNS for above, below in zip(upper, lower, strict=False)):
        raise ConfigError(f"{name}, row {start}: the header goes on in the next row. Put the names in one row.")


def _without_totals(lines: Lines, name: object, unit: str) -> Lines:
    """Leaves out the totals that close the table, and those further up that are the sum of the rows above them."""
    section: list[list[str]] = []
    closing: list[Line] = []

    def report(skipped: list[Line]) -> None:
        for number, _ in skipped:
            log.warning("%s: %s %d sums up the rows above it, and is skipped.", name, unit, number)

    for number, cells in lines:
        if section and _is_summary(cells):
            closing.append((number, cells))
            continue
        if closing:
            if _adds_up(closing[0][1], section):
                report(closing)
            else:
                yield from closing
            section, closing = [], []
        section.append(cells)
        yield number, cells
    report(closing)


def _is_summary(cells: list[str]) -> bool:
    """Whether the row is a word such as "Total", and then only figures."""
    if len(label := next(filter(None, map(str.strip, cells)))) > _LONGEST_LABEL:
        return False
    label = _LABEL_END.sub("", label)
    if not (_TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label)):
        return False
    _, *figures = filter(None, map(str.strip, cells))
    return all(map(_FIGURE.fullmatch, figures)) and bool(figures or _TOTAL.fullmatch(label))


def _adds_up(total: list[str], rows: list[list[str]]) -> bool:
    def number(cells: list[str], column: int) -> float:
        try:
            return float(cells[column].replace(",", ""))
        except (ValueError, IndexError):
            return 0.0

    columns = [column for column in range(len(total)) if number(total, column)]
    return len(rows) > 1 and any(
        math.isclose(number(total, column), sum(number(row, column) for row in rows)) for column in columns
    )


def csv_lines(text: str, name: object, config: DataConfig, *, tabs: bool) -> Lines:
    """The lines of a CSV file. With `tabs`, the separator is a tab unless the header shows another."""
    marks = "\t,;|" if tabs else ",;\t|"
    if declared := re.match(r'"?sep=(.)"?[,;]*(?=\n)', text, re.IGNORECASE):
        marks, text = declared[1], text[declared.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start = text[: 1 << 20]

    def header_under(mark: str) -> tuple[tuple[bool, int, bool, int, int], Line]:
        """How well the separator fits, and the header that it gives."""
        head = list(itertools.islice(_split(start, name, mark, True, False), HEADER_WITHIN)) or [(1, [""])]
        header = find_header([cells for _, cells in head], config, ragged=False)
        line, cells = head[header.position]
        # The header decides, since prompts are full of commas and semicolons. But most rows must be as wide.
        alike = [len(row) == len(cells) for _, row in head[header.position + 1 :]]
        is_table = header.known > 0 or len(cells) > 1
        is_even = is_table and 2 * sum(alike) >= len(alike) > 0
        return (is_even, header.known, is_table, -line, len(cells)), (line, cells)

    headers = {mark: header_under(mark) for mark in marks}
    mark = max(marks, key=lambda mark: headers[mark][0])
    line, cells = headers[mark][1]
    if len(cells) == 1:
        mark = marks[0]
    header = start.split("\n")[line - 1]
    spaced = header.count(mark + " ") == header.count(mark) > 0
    return _split(text, name, mark, spaced, True)


def _split(text: str, name: object, mark: str, spaced: bool, strict: bool) -> Lines:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=mark, skipinitialspace=spaced, strict=strict), 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{name}, line {line}: broken quoting ({error}). A field that starts with a double quote must end "
            "with one, and each one inside it must be doubled."
        ) from None
