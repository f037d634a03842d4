"""Tables: finds the separator and the header, and names each row's cells."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Set
from pathlib import Path

from rl_config import ConfigError
from rl_trainer.data.columns import fold

log = logging.getLogger(__name__)

Lines = Iterator[tuple[int, list[str]]]
"""The cells of each row that isn't blank, with the number of the line where it starts."""

_HEADER_WITHIN = 30


def named_rows(lines: Lines, name: object, unit: str, known: Set[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows below the header. A sheet, whose `unit` is "row", doesn't store the blank cells at a row's end."""
    if not (head := list(itertools.islice(lines, _HEADER_WITHIN))):
        return
    index = _find_header(head, known)
    start, written = head[index]
    if index:
        log.warning("%s: %s %d is taken for the header, and what is above it is skipped.", name, unit, start)
    header = [cell.strip() for cell in written]
    seen: set[str] = set()
    for column in filter(None, header):
        if column in seen:
            raise ConfigError(f"{name}, {unit} {start}: the header has the column {column!r} twice.")
        seen.add(column)
    for number, cells in itertools.chain(head[index + 1 :], lines):
        if unit == "line" and len(cells) != len(header):
            raise ConfigError(
                f"{name}, line {number}: {len(cells)} field(s), but the header has {len(header)}. "
                "A field that holds the separator or a line break needs double quotes."
            )
        if cells != written:  # Joined files repeat the header.
            yield f"{unit} {number}", {k: v for k, v in itertools.zip_longest(header, cells, fillvalue="") if k}


def csv_lines(text: str, path: Path, known: Set[str]) -> Lines:
    marks = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if declared := re.match(r'"?sep=(.)"?[,;]*(?=\n)', text, re.IGNORECASE):
        marks, text = declared[1], text[declared.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def fit(mark: str) -> tuple[int, bool, int, int]:
        # Only the header can tell: prompts are full of commas and semicolons.
        head = list(itertools.islice(_split(text[: 1 << 20], path, mark, True, False), _HEADER_WITHIN)) or [(1, [])]
        line, cells = head[_find_header(head, known)]
        named, filled = _count(cells, known)
        return named, named > 0 or filled > 1, -line, filled

    fits = {mark: fit(mark) for mark in marks}
    mark = max(fits, key=fits.__getitem__)
    header = text[: 1 << 20].split("\n")[-fits[mark][2] - 1]
    spaced = header.count(mark + " ") == header.count(mark) > 0
    return _split(text, path, mark, spaced, True)


def _split(text: str, path: Path, mark: str, spaced: bool, strict: bool) -> Lines:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=mark, skipinitialspace=spaced, strict=strict), 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: broken quoting ({error}). A field that starts with a double quote must end "
            "with one, and each one inside it must be doubled."
        ) from None


def _find_header(head: list[tuple[int, list[str]]], known: Set[str]) -> int:
    """The first row with a known name, or else with two cells. A title may hold such a name too, but is narrower."""
    counts = [_count(cells, known) for _, cells in head]
    if not (naming := [index for index, (named, _) in enumerate(counts) if named]):
        return next((index for index, (_, filled) in enumerate(counts) if filled > 1), 0)
    named, filled = counts[naming[0]]
    return next(
        (index for index in naming if counts[index][0] >= max(named, 2) and counts[index][1] > filled), naming[0]
    )


def _count(cells: list[str], known: Set[str]) -> tuple[int, int]:
    """How many known names a row has, and how many cells that aren't blank."""
    return len({fold(cell[:200]) for cell in cells} & known), sum(bool(cell.strip()) for cell in cells)
