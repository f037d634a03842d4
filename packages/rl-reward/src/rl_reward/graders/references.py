"""Reads a row's reference answer as text."""

import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# What spreadsheets and pandas write for a value that they lack.
_MISSING = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL|ERROR)!)|nan|<NA>")


class UnreadableReference(ValueError):
    """The fault is the data's and not the policy's, so the sample is unscored."""

    def __init__(self, answer: Any) -> None:
        super().__init__(f"can't read the reference answer {reprlib.repr(answer)}")


def references(answer: Any) -> list[str]:
    """The texts of which an answer must match one: the reference, or each item of a list that isn't blank."""
    items = answer.tolist() if hasattr(answer, "tolist") else answer
    items = items if isinstance(items, list | tuple) else [items]
    if any(isinstance(item, list | tuple | Mapping | bytes) for item in items):
        raise UnreadableReference(answer)
    if not (texts := [text for text in map(_text, items) if text and not _MISSING.fullmatch(text)]):
        raise UnreadableReference(answer)
    return texts


def _text(item: Any) -> str:
    if isinstance(item, float):
        # Digits after the 15th come from binary rounding, as in 0.1 + 0.2.
        number = Decimal(str(item if item.is_integer() else float(f"{item:.15g}")))
        return format(number, "f") if number.is_finite() else ""
    return "" if item is None else str(item).strip()
