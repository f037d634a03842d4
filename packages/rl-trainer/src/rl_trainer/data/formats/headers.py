"""Finds a table's header among its first rows, and never takes a row of data for it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rl_config import DataConfig
from rl_trainer.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, fold

HEADER_WITHIN = 30

_COMMON_NAMES = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, "completion", "chosen", "rejected"}
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d.,:/ -]*%?")
_QUESTION = re.compile(r"\S+(\s+\S+){2,}\?")
_REMARK = re.compile(r"#\s*\w.*|.*:", re.DOTALL)


class Header(NamedTuple):
    position: int
    """Its place in the rows that were searched."""
    known: int
    """How many of its names are known ones."""
    rival: int | None = None
    """The place of a row above it that could as well be the header."""
    is_data: bool = False
    """Whether it looks like a row of data, so that the table has no header."""


@dataclass(frozen=True)
class _Candidate:
    cells: list[str]
    filled: set[int]
    known: set[int]
    """The columns that hold a usual name, or one that the config gives."""
    configured: bool
    """Whether it holds a name that the config gives."""
    has_values: bool
    """Whether it holds a number, a date or a question, as names seldom are."""


def find_header(rows: list[list[str]], config: DataConfig, *, ragged: bool) -> Header:
    """The header of a table that begins with these rows. With `ragged`, a row's length says nothing."""
    configured = {fold(key) for key in (config.prompt_key, config.answer_key) if key}
    candidates = [_candidate(cells, configured) for cells in rows]
    position = _naming_row(candidates)
    if position is None:
        position = next((at for at, row in enumerate(candidates) if len(row.filled) > 1 and not _is_remark(row)), 0)
    header = candidates[position]
    rivals = [at for at in range(position) if _could_be_header(candidates[at], header, ragged)]
    if rivals:
        # One known word further down, or one among numbers, is a value.
        is_value = header.has_values or (len(header.known) < 2 and len(rivals) > 1)
        first = candidates[rivals[0]]
        has_names = first.known and (_fills(first, header) or len(rivals) > 1)
        if is_value or has_names:
            position, header = rivals[0], first
        elif not header.configured:
            return Header(position, len(header.known), rival=rivals[0])
    is_data = header.has_values and len(header.known) < 2 and not header.configured
    return Header(position, len(header.known), is_data=is_data)


def _candidate(cells: list[str], configured: set[str]) -> _Candidate:
    cells = [cell.strip()[:200] for cell in cells]
    names = [fold(cell) for cell in cells]
    known = {at for at, name in enumerate(names) if name in _COMMON_NAMES or name in configured}
    others = [cell for at, cell in enumerate(cells) if at not in known]
    return _Candidate(
        cells,
        filled={at for at, cell in enumerate(cells) if cell},
        known=known,
        configured=not configured.isdisjoint(names),
        has_values=any(_NUMBER_OR_DATE.fullmatch(cell) or _QUESTION.fullmatch(cell) for cell in others),
    )


def _naming_row(candidates: list[_Candidate]) -> int | None:
    """The first row with a known name. A title may hold such a name too, but is narrower than the header."""
    naming = [at for at, row in enumerate(candidates) if row.known]
    if not naming:
        return None
    first = candidates[naming[0]]
    for at in naming:
        row = candidates[at]
        if row.configured and (len(row.filled) > 1 or len(first.filled) == 1 == len(candidates[-1].filled)):
            return at
    for at in naming:
        row = candidates[at]
        if len(row.known) >= max(len(first.known), 2) and len(row.filled) > len(first.filled):
            return at
    return naming[0]


def _is_remark(row: _Candidate) -> bool:
    """Whether it is like `# Exported today` or `Source:,the web`."""
    return bool(_REMARK.fullmatch(row.cells[0])) and not any(cell.endswith(":") for cell in row.cells[1:])


def _fills(row: _Candidate, header: _Candidate) -> bool:
    return len(row.filled) >= len(header.filled)


def _could_be_header(row: _Candidate, header: _Candidate, ragged: bool) -> bool:
    """Whether a row above `header` is as wide as the table, but for one column, unlike a title or a remark."""
    if _is_remark(row) or not header.known <= row.filled:
        return False
    if not ragged and len(row.cells) != len(header.cells):
        return False
    return _fills(row, header) or (len(row.filled) >= max(len(header.filled) - 1, 2) and not row.has_values)
