"""Finds the columns of a data source by their names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rl_config import ConfigError, DataConfig

if TYPE_CHECKING:
    from rl_trainer.data.rows import Row

Column = tuple[str, ...]
"""A column's name, and the fields within it."""

ABSENT = object()

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "input", "query", "text")
# verl's comes first: such rows often keep the worked solution in another of these.
ANSWER_COLUMNS = (
    "reward_model.ground_truth",
    *("answer", "ground_truth", "final_answer", "expected_answer", "solution", "label", "target"),
)


def fold(name: object) -> str:
    """A column's name as a parameter would spell it: `Final Answer` is `final_answer`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().lower()) or str(name)


def cell(row: Row, column: Column) -> Any:
    """The row's value in that column, or `ABSENT`."""
    value: Any = row.values
    for name in column:
        if value is not None:
            value = value.get(name, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def value_of(row: Row, column: Column | None) -> Any:
    """The row's value in that column, or None."""
    value = cell(row, column) if column else None
    return None if value is ABSENT else value


def by_source(rows: Iterable[Row]) -> dict[tuple[str, str | None], list[Row]]:
    sources: dict[tuple[str, str | None], list[Row]] = {}
    for row in rows:
        sources.setdefault(row.part, []).append(row)
    return sources


class Columns:
    """The columns of the rows of one source."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._names = list(dict.fromkeys(name for row in rows for name in row.values))
        self.source = rows[0].source or rows[0].origin
        self.listed = f"Its columns are: {', '.join(map(str, self._names))}."
        self._spellings: dict[str, list[str]] = {}
        for name in self._names:
            self._spellings.setdefault(fold(name), []).append(name)
        self._folded = {
            spellings[0]: name
            for name, spellings in self._spellings.items()
            if len(spellings) == 1 and spellings[0] != name
        }

    def find(self, key: str) -> Column | None:
        """The column of that name in any spelling, or the field `column.field`."""
        for name, *fields in ([key], key.split(".")):
            found = [name] if name in self._names else self._spellings.get(fold(name), [])
            if len(found) > 1:
                raise ConfigError(f"{self.source} has both {found[0]!r} and {found[1]!r}. Rename one of them.")
            if found and any(cell(row, (found[0], *fields)) is not ABSENT for row in self._rows):
                return found[0], *fields
        return None

    def detect(self, candidates: Sequence[str], taken: Column | None = None) -> Column | None:
        """The first of these columns in which some row has a value."""
        found = (column for column in map(self.find, candidates) if column and column != taken)
        return next((column for column in found if any(value_of(row, column) is not None for row in self._rows)), None)

    def named(self, name: str | None, key: str) -> Column | None:
        """The column that the setting `key` names, which must exist. None if it names none."""
        if not name:
            return None
        if not (column := self.find(name)):
            raise ConfigError(f"{self.source} has no column {name!r}, which {key} names. {self.listed}")
        return column

    def prompt(self, config: DataConfig, answer: Column | None) -> Column | None:
        if config.prompt_key:
            return self.named(config.prompt_key, "data.prompt_key")
        prompt = self.detect(PROMPT_COLUMNS, answer)
        if prompt and fold(prompt[0]) == "instruction":
            rest = self.detect(["input"], answer)
            if rest and any(value_of(row, rest) for row in self._rows):
                raise ConfigError(
                    f"{self.source} has both {prompt[0]!r} and {rest[0]!r}, and either alone may be half a prompt. "
                    "Join them into one column, or choose one with data.prompt_key."
                )
        return prompt

    def pictures(self, config: DataConfig, prompt: Column | None) -> list[Column | None]:
        """The column of images, and that of videos."""
        return [
            self.detect([f"{kind}s", kind], prompt) if name is None else self.named(name, f"data.{kind}_key")
            for kind, name in (("image", config.image_key), ("video", config.video_key))
        ]

    def values(self, row: Row) -> dict[str, Any]:
        """The row's values, also under the folded names."""
        if not self._folded:
            return row.values
        return row.values | {self._folded[name]: value for name, value in row.values.items() if name in self._folded}
