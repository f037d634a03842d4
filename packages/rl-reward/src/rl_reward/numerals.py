"""Find the number that a text gives as its answer, in time linear in the text's length."""

import re
from collections import deque
from decimal import Context, Decimal

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
# A hyphen that follows a word or a bracket is a dash or a subtraction, as in "16-3".
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)-])-)?(?P<top>{_UNSIGNED})(?:/(?P<bottom>{_UNSIGNED}))?")
_HASHES = r"####[\s*:]*+(?i:(?:the )?(?:final )?answer(?: is)?[\s*:]*+)?(?=-?\.?\d)"
_BOX = r"\\boxed ?\{(?P<box>(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_MARK = re.compile(f"{_HASHES}|{_BOX}")
_DECORATION = re.compile(r"\\?[$€£¥]|\\[!,]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]++)\}\{([\d.,]++)\}")
# Without traps, a division by zero gives a value that equals no answer.
_ARITHMETIC = Context(traps=[])


def final_number(text: str) -> Decimal | None:
    r"""The last number marked by `####` or `\boxed{}`. Without such a mark, the last number of all."""
    text = _DECORATION.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    marked = None
    for mark in _MARK.finditer(text):
        box = mark["box"]
        found = _NUMBER.match(text, mark.end()) if box is None else _NUMBER.search(box.rpartition("=")[2])
        marked = found or marked
    number = marked or next(iter(deque(_NUMBER.finditer(text), maxlen=1)), None)
    if number is None:
        return None
    value = Decimal((number["minus"] or "") + number["top"].replace(",", ""))
    return _ARITHMETIC.divide(value, Decimal(number["bottom"].replace(",", ""))) if number["bottom"] else value
