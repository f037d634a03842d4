"""Finds the number that a text gives as its answer, in time linear in the text's length."""

import re
from collections import deque
from decimal import Context, Decimal

from rl_reward.graders.marks import Mark, last_answer, marks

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
_PART_AFTER = re.compile(
    r"[:,.]\d| \d{3}(?!\d)|[\^_²³¹⁰⁴-⁹⁻]|/[\\(]| ?(?:[√π¼-¾⅐-⅞]|\\(?:sqrt|pi|[dt]?frac))|[abinxyzkKMB]\b(?!\.m)"
    r"| +(?:hundred|and a (?:half|third|quarter))\b"
)
_GROUP = re.compile(r"(?<![\d.])\d{1,3} \Z")
# Spaces that don't break, and the Swiss apostrophe, only ever join the groups of one number.
_GROUP_MARK = re.compile(r"(?<=\d)['\u2019\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}](?=\d{3}(?!\d))")
_MINUS = re.compile(r"(?i)[\N{MINUS SIGN}\N{EN DASH}]|(?:\bnegative|(?<=is )minus|\A\s*(?:minus|-)) +(?=\d)")
# What shows that a number is one of several, a bound, or denied.
_HEDGE_BEFORE = re.compile(r"(?i)(?:\d[ ,(]+or(?: maybe| perhaps)?|between [\d.,]+ and|\bnot|n't|[±≠]|\\pm|\\neq?) *\Z")
_OPEN_END = r"or (?:more|less|fewer|so)\b"
_ALTERNATIVE = re.compile(rf"(?: ?(?:to|and|[-+*,])| |[ ,(]*or(?: maybe| perhaps)?) ?-?\d| (?i:{_OPEN_END})")
_BOUND = re.compile(rf"(?i)\b(?:at (?:least|most)\b|(?:more|less|fewer) than\b|{_OPEN_END})")
_LIST = re.compile(r"[-\d., ]++(?:and [-\d.]++)?")
_ANSWER_LINE = re.compile(r"(?im)^[# ]*+(?:final )?answer: *+(?=-?\d[\d.,/]*+[^\d\n]{0,20}$)")
_ANSWER_IS = re.compile(r"(?i)answer is:? *+(?=-?\d)")
_SAME_CLAUSE = re.compile(r"(?: ++[^\W\d]++){0,4}? ++(?:in|for|per|after|over|of|each|every|at) (?:the |all )?")
_EQUALS = re.compile(r"(?<![<>!])=")
_UNIT_POWER = re.compile(r"(?<=[^\W\d])\s*\^\{?[23]\}?")
_FORMULA = re.compile(r"\\(?!%)|[\^_{}+*<>√π≤≥!]")
_INTRODUCTION = re.compile(r"(?i)(?:\bA:|answer(?: is)?:?|=|>>)\s*\Z")
_WORD = re.compile(r"[^\W\d]{2,}")
_SENTENCE_WORDS = 5
_CONTEXT = 30
# Without traps, a division by zero gives a value that equals no answer.
_ARITHMETIC = Context(prec=100, traps=[])


def final_number(text: str, *, cut: bool = False) -> Decimal | None:
    """The last marked number. Without a mark it is the stated or the last one, unless the text was `cut` off."""
    if found := marks(text, cut=cut):
        numbers = [_marked(mark) for mark in last_answer(text, found)]
        return numbers[0] if len(set(numbers)) == 1 else _OTHER
    return None if cut else _last(_plain(text))


def ends_in_hedge(text: str) -> bool:
    """Whether its last number is denied, or is one of several, as in `not 18` and `17 or 18`."""
    last = deque(_NUMBER.finditer(_plain(text)), maxlen=1)
    return bool(last) and _is_hedged(last[0])


def states_bound(text: str) -> bool:
    """Whether it gives a bound in place of a value, as `at least 5` and `5 or more` do."""
    return _BOUND.search(text) is not None


def with_minus_signs(text: str) -> str:
    """With a hyphen for a typeset minus, and for the word in `negative 5`."""
    return _MINUS.sub("-", text)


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
    text = with_minus_signs(_GROUP_MARK.sub(",", text.replace("{,}", ",")))
    text = _LATEX_POWER.sub(lambda match: f"x10^{match[1] or match[2]}", text)
    text = _LATEX_FRACTION.sub(_slashed, text)
    return _UNIT_POWER.sub("", text)


def _slashed(fraction: re.Match[str]) -> str:
    space = "" if fraction["whole"] is None else " "
    return f"{space}{fraction[2] or fraction[3]}/{fraction[4] or fraction[5]}"


def _marked(mark: Mark) -> Decimal:
    text = _plain(mark.text).strip()
    if mark.kind == "box":
        return _lone(_EQUALS.split(text)[-1])
    if mark.kind == "tag":
        if _LIST.fullmatch(text):
            return _lone(text)
        return _OTHER if (number := _last(text)) is None else number
    return _first(text)


def _first(text: str) -> Decimal:
    """The number that a line starts with, or the result of the sum that it starts with."""
    first = _NUMBER.match(text)
    if first and "=" in text and _ALTERNATIVE.match(text, first.end()):
        return _lone(_EQUALS.split(text)[-1])
    return _value(first) if first and not _ALTERNATIVE.match(text, first.end()) else _OTHER


def _lone(text: str) -> Decimal:
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or states_bound(text):
        return _OTHER
    if _FORMULA.search(text[: numbers[0].start()] + text[numbers[0].end() :]):
        return _OTHER
    return _OTHER if text[: numbers[0].start()][-1:].isalpha() else _value(numbers[0])


def _last(text: str) -> Decimal | None:
    """That of the last line `Answer: 18`, or the 18 of a closing `the answer is 18 eggs in 7 days`, or the last."""
    if line := deque(_ANSWER_LINE.finditer(text), maxlen=1):
        return _first(text[line[0].end() :].partition("\n")[0])
    if not (numbers := deque(_NUMBER.finditer(text), maxlen=2)):
        return None
    first, last = numbers[0], numbers[-1]
    stated = _ANSWER_IS.search(text, max(first.start() - _CONTEXT, 0), first.end())
    if stated and stated.end() == first.start() and _SAME_CLAUSE.fullmatch(text, first.end(), last.start()):
        return _first(text[first.start() :])
    return _value(last)


def _is_hedged(number: re.Match[str]) -> bool:
    return _HEDGE_BEFORE.search(_before(number)) is not None


def _before(number: re.Match[str]) -> str:
    return number.string[max(number.start() - _CONTEXT, 0) : number.start()]


def _value(number: re.Match[str]) -> Decimal:
    before = _before(number)
    if _PART_BEFORE.search(before) or _PART_AFTER.match(number.string, number.end()) or _is_hedged(number):
        return _OTHER
    if _GROUP.search(before) and re.fullmatch(r"\d{3}(?:\.\d+)?", number[0]):
        return _OTHER
    value = Decimal(number["top"].replace(",", ""))
    if number["bottom"]:
        value = _ARITHMETIC.divide(value, Decimal(number["bottom"].replace(",", "")))
    if number["whole"]:
        value = _ARITHMETIC.add(value, Decimal(number["whole"]))
    if power := int(number["power"] or 0) + SCALES.get((number["scale"] or "").lower(), 0):
        value = _ARITHMETIC.scaleb(value, power)
    return value.copy_negate() if number["minus"] else value
