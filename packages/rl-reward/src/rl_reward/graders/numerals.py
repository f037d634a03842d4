"""Finds the number that a text gives as its answer, in time linear in the text's length."""

import re
from collections import deque
from decimal import Context, Decimal

from rl_reward.graders.marks import Mark, marks

SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# What a text gives if its answer is no plain number, such as `2\sqrt{3}` or `3:45`. It equals nothing.
_OTHER = Decimal("NaN")

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
# A hyphen that follows a word or a bracket is a dash or a subtraction, as in "16-3".
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)-])-)?(?:(?<!\d)(?P<whole>\d{{1,9}}) (?=\d{{1,2}}/\d))?(?P<top>{_UNSIGNED})"
    rf"(?:/(?P<bottom>{_UNSIGNED})"
    rf"|(?:[eE]| ?[x*\N{{MULTIPLICATION SIGN}}] ?10\^)(?P<power>[-+]?\d{{1,4}})(?!\d)|:00(?!\d))?"
    rf"(?: *+(?P<scale>(?i:{'|'.join(SCALES)}))\b)?"
)
_DECORATION = re.compile(r"\\?[$€£¥]|\\[!,]|\\[()\[\]]|\^\{?\\circ\}?|\*\*(?!\d)|(?<!\d)\*\*")
_LATEX_TEXT = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\{((?:[^{}]|\{,\})*+)\}|\\[ ;]|\\quad|~")
_LATEX_FRACTION = re.compile(r"(?P<whole>(?<=\d))?\\[dt]?frac(?:\{(-?[\d.,]++)\}|(\d))(?:\{([\d.,]++)\}|(\d))")
_LATEX_POWER = re.compile(r"(?:\\times|\\cdot|\N{MULTIPLICATION SIGN}) ?10\^(?:\{([-+]?\d++)\}|(\d++))")
# What shows a number to be only a part of a time, a power, a root or a number with a decimal comma.
_PART_BEFORE = re.compile(r"(?:\d[:,.]|[\^_√]\{?|\\sqrt ?\{?|[}π]/|\\pi ?/|\}\{)\Z")
_PART_AFTER = re.compile(r"[:,.]\d| \d{3}(?!\d)|[\^_²³]|/[\\(]| ?(?:[√π]|\\(?:sqrt|pi|[dt]?frac))|[xyk]\b")
_ALTERNATIVE = re.compile(r" ?(?:or|to|[-+*,]) ?-?\d")
_UNIT_POWER = re.compile(r"(?<=[^\W\d])\s*\^\{?[23]\}?")
_FORMULA = re.compile(r"\\(?!%)|[\^_{}+*<>√π]")
_INTRODUCTION = re.compile(r"(?i)(?:\bA:|answer(?: is)?:?|=|>>)\s*\Z")
_WORD = re.compile(r"[^\W\d]{2,}")
_SENTENCE_WORDS = 5
# Without traps, a division by zero gives a value that equals no answer.
_ARITHMETIC = Context(prec=100, traps=[])


def final_number(text: str, *, cut: bool = False) -> Decimal | None:
    """The last marked number. Without a mark it is the last number of all, unless the text was `cut` off."""
    if found := marks(text, cut=cut):
        return _marked(found[-1])
    return None if cut else _last(_plain(text))


def reference_number(text: str) -> Decimal | None:
    """The number of a reference: a number with its unit, or a solution that ends in one. None for anything else."""
    if found := marks(text):
        number: Decimal | None = _marked(found[-1])
    else:
        text = _plain(text)
        numbers = list(_NUMBER.finditer(text))
        stated = numbers and _INTRODUCTION.search(text[: numbers[-1].start()][-20:])
        is_solution = stated or len(_WORD.findall(text)) >= _SENTENCE_WORDS
        number = _last(text) if is_solution else _lone(text)
    return number if number is not None and number.is_finite() else None


def _plain(text: str) -> str:
    text = _LATEX_TEXT.sub(lambda match: match[1] or " ", _DECORATION.sub("", text))
    text = text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = _LATEX_POWER.sub(lambda match: f"x10^{match[1] or match[2]}", text)
    text = _LATEX_FRACTION.sub(_slashed, text)
    return _UNIT_POWER.sub("", text)


def _slashed(fraction: re.Match[str]) -> str:
    space = "" if fraction["whole"] is None else " "
    return f"{space}{fraction[2] or fraction[3]}/{fraction[4] or fraction[5]}"


def _marked(mark: Mark) -> Decimal:
    text = _plain(mark.text).strip()
    if mark.kind == "box":
        return _lone(text.rpartition("=")[2])
    if mark.kind == "tag":
        return _OTHER if (number := _last(text)) is None else number
    first = _NUMBER.match(text)
    if first and "=" in text and _ALTERNATIVE.match(text, first.end()):
        return _lone(text.rpartition("=")[2])
    return _value(first) if first and not _ALTERNATIVE.match(text, first.end()) else _OTHER


def _lone(text: str) -> Decimal:
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or _FORMULA.search(text[: numbers[0].start()] + text[numbers[0].end() :]):
        return _OTHER
    return _OTHER if text[: numbers[0].start()][-1:].isalpha() else _value(numbers[0])


def _last(text: str) -> Decimal | None:
    last = deque(_NUMBER.finditer(text), maxlen=1)
    return _value(last[0]) if last else None


def _value(number: re.Match[str]) -> Decimal:
    text, start = number.string, number.start()
    if _PART_BEFORE.search(text[max(start - 8, 0) : start]) or _PART_AFTER.match(text, number.end()):
        return _OTHER
    value = Decimal(number["top"].replace(",", ""))
    if number["bottom"]:
        value = _ARITHMETIC.divide(value, Decimal(number["bottom"].replace(",", "")))
    if number["whole"]:
        value = _ARITHMETIC.add(value, Decimal(number["whole"]))
    if power := int(number["power"] or 0) + SCALES.get((number["scale"] or "").lower(), 0):
        value = _ARITHMETIC.scaleb(value, power)
    return value.copy_negate() if number["minus"] else value
