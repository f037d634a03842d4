"""Compares mathematical answers: words, bases and times as they are written, and the rest through math-verify."""

import re
from decimal import Decimal
from typing import Any

from rl_reward.graders.marks import last_answer, marks
from rl_reward.graders.numerals import SCALES, ends_in_hedge, states_bound, with_minus_signs
from rl_reward.graders.references import UnreadableReference

_DELIMITED = re.compile(r"(?<!\\)\$.+\$|(?<!\\)\\[(\[]", re.DOTALL)
_WRAPPED = re.compile(r"\$+([^$]+)\$+\.?|\\\(((?:(?!\\\().)+)\\\)\.?|\\\[((?:(?!\\\[).)+)\\\]\.?", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"-?\d[\d,]*+(?:\.\d++)?")
# A table's word for a missing value, and a list that was saved as text.
_NO_FORMULA = re.compile(r"""(?is)n/a|[-?]+|\[(["']).*\1\]""")
_STATED = re.compile(r"(?i)answer(?: is:?|:)[\s*]*+(?P<text>[^\n]+)")
_TEXT = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm|it)|mbox)\s*\{([^{}]*+)\}")
_SPACING = re.compile(r"\\[ ,;!]|\\left|\\right|(?!(?<=\d) \d(?!\d\d))\s|[~$]|\*\*")
_DECIMAL = r"(?<![\w.,])(?P<digits>\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d++(?:\.\d++)?)"
_SCIENTIFIC = re.compile(rf"{_DECIMAL}[eE](?P<power>[-+]?\d{{1,3}})(?![\w^{{]|\.\d)")
_SCALED = re.compile(
    rf"(?i){_DECIMAL}(?:\s|\\[ ,;]|~)*+(?P<text>\\(?:text|mathrm|mbox)\{{[\s~]*+)?(?P<scale>{'|'.join(SCALES)})s?\b"
)
# As in `#### 12 apples in all`.
_REMARK = re.compile(rf"(?<=[\d}}%.]) (?!(?:or|and|to|hundred|dozen|{'|'.join(SCALES)})\b)[A-Za-z]{{2}}")
_SCALE_WORD = re.compile(rf"(?i)\b(?:hundred|dozen|{'|'.join(SCALES)})")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '-]+[^\W\d_]{2,})*")
_BASE = re.compile(r"(?P<digits>-?(?:\d[\dA-Z.]*|[A-Z]+\d[\dA-Z]*|[A-F]{2,}))_\{?\(?(?P<base>\d+|[a-z]{3,})\)?\}?")
_BASE_NAMES = "zero one two three four five six seven eight nine ten eleven twelve".split()
# A time or a ratio; a date or a difference; a decimal comma or a pair.
_TWO_READINGS = re.compile(
    r"(?i)\d+(?::\d\d)+(?:[ap]\.?m)?|\d{4}-\d\d-\d\d|\d+/\d+/\d+|-?\d+(?:\.\d{3})*(?:,|\{,\})(?!\d{3}$)\d+"
)
_UNITS = [
    re.compile(rf"(?i)[\d}}](?:{names})s?(?:\^\{{?(\d)\}}?)?\Z")
    for names in (
        "mm|millimet(?:er|re) cm|centimet(?:er|re) m|met(?:er|re) km|kilomet(?:er|re) in|inch|inche ft|foot|feet "
        "yd|yard mi|mile g|gram kg|kilogram lb|pound oz|ounce ml|millilit(?:er|re) l|lit(?:er|re) s|sec|second "
        r"min|minute h|hr|hour day week month year cent dollar a\.?m p\.?m"
    ).split()
]
_NUMERAL = re.compile(r"-?\b[A-F]*\d(?:[:,]\d|\w|(?<=_)\{\d+\})*+")
# math-verify drops these as units, and so takes `2t` for 2.
_VARIABLE_AT_END = re.compile(r"(?:(?<=[\d}])|(?<=[^\d\s]\s))([cdghlmost]|ab|bc)\Z")
_RELATIVE_ERROR = 5e-5


def reference_formula(reference: str) -> str:
    """The answer in a reference, which may be a whole solution."""
    formula = marked_formula(reference) if "####" not in reference else None
    if formula is None:
        formula = _stated(reference.rpartition("####")[2])
    if _NO_FORMULA.fullmatch(formula):
        raise UnreadableReference(reference)
    if not _bare(formula) or formula.count("{") - formula.count(r"\{") != formula.count("}") - formula.count(r"\}"):
        raise UnreadableReference(reference)
    return _unwrapped(formula)


def has_two_readings(formula: str) -> bool:
    return _TWO_READINGS.fullmatch(_bare(formula)) is not None and ", " not in formula


def marked_formula(text: str, *, cut: bool = False) -> str | None:
    """The last marked answer. Boxes in a row make one answer with several parts."""
    if not (found := marks(text, cut=cut)):
        return None
    parts = last_answer(text, found)
    if parts[0].kind == "hashes":
        return _REMARK.split(parts[0].text, maxsplit=1)[0]
    return ", ".join(dict.fromkeys(_unwrapped(part.text) for part in parts))


def answers(reply: str, expected: str, *, cut: bool) -> bool:
    """Whether a reply's answer is the formula `expected`."""
    reply, expected = with_minus_signs(reply), with_minus_signs(expected)
    marked = marked_formula(reply, cut=cut)
    if marked is None and cut:
        return False
    given = _stated(reply) if marked is None else marked
    if _bare(given) == _bare(expected):
        return True
    if marked is None and _PLAIN_NUMBER.fullmatch(_bare(given)):
        # math-verify might pick a later number, and then one reply would be right for two references.
        marked = _bare(given)
    if marked is None and _PLAIN_NUMBER.fullmatch(_bare(expected)) and ends_in_hedge(reply):
        return False
    if _is_words(expected):
        return _bare(given).casefold() == _bare(expected).casefold()
    if marked is None and (_BASE.fullmatch(_bare(expected)) or has_two_readings(expected)):
        given = (_NUMERAL.findall(given) or [""])[-1]
    if _BASE.fullmatch(_bare(expected)) or _BASE.fullmatch(_bare(given)):
        (digits, base), (wanted_digits, wanted_base) = _in_base(given), _in_base(expected)
        return digits == wanted_digits and base in (None, wanted_base or "10")
    if len({_unit(given), _unit(expected)} - {None}) > 1:
        return False
    if has_two_readings(expected) and _without_half_day(given) == _without_half_day(expected):
        return True
    if _is_mixed(expected) or (marked is not None and _is_mixed(marked)):
        return False
    if not (wanted := _parsed(expected, bare=not _DELIMITED.search(expected))):
        raise UnreadableReference(expected)
    if marked is None:
        same = _equivalent(wanted, _parsed(reply, bare=False))
    else:
        is_prose = _DELIMITED.search(marked) or re.search(
            r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,} ", _TEXT.sub("", marked)
        )
        same = _equivalent(wanted, _parsed(marked, bare=not is_prose))
    if same and has_two_readings(expected):
        raise UnreadableReference(expected)
    return same


def _stated(reply: str) -> str:
    stated = _STATED.findall(reply)
    return _unwrapped((stated[-1] if stated else reply).strip())


def _unwrapped(formula: str) -> str:
    wrapped = _WRAPPED.fullmatch(formula)
    return wrapped[wrapped.lastindex or 0].strip() if wrapped else formula


def _bare(formula: str) -> str:
    """Without what only changes its looks."""
    return _SPACING.sub("", _TEXT.sub(r"\1", formula)).rstrip(".")


def _unit(formula: str) -> tuple[int, str | None] | None:
    """Which of the common units it ends in, however that is spelled, and to which power."""
    bare = _bare(formula)[-40:]
    return next(((index, found[1]) for index, unit in enumerate(_UNITS) if (found := unit.search(bare))), None)


def _without_half_day(formula: str) -> str:
    return re.sub(r"(?i)[ap]\.?m\Z", "", _bare(formula))


def _is_words(formula: str) -> bool:
    """`listen` and `no` are words. `xy`, `abc` and `mgh` are products, whose letters may come in any order."""
    text = _TEXT.sub(r"\1", formula).strip().rstrip(".")
    if len(text) < 2 or not _WORDS.fullmatch(text):
        return False
    if _TEXT.search(formula) or not (text.isascii() and text.islower()) or text == "no":
        return True
    return len(text) > 2 and bool(re.search("[aeiouy]", text)) and text not in "abcd" and text not in "uvwxyz"


def _in_base(formula: str) -> tuple[str, str | None]:
    if not (number := _BASE.fullmatch(_bare(formula))):
        return _bare(formula).lstrip("0"), None
    base = number["base"]
    return number["digits"].lstrip("0"), str(_BASE_NAMES.index(base)) if base in _BASE_NAMES else base


def _is_mixed(formula: str) -> bool:
    r"""Whether it has words that count, as `3 \text{ hours } 15 \text{ minutes}` has. math-verify would drop them."""
    formula = _spelled_out(formula)
    if _SCALE_WORD.search(formula) or states_bound(formula):
        return True
    return re.search(r"\d\s*\\(?:text|mbox)\{[^{}]*\}[\s\\,;]*\d.*\}\Z", formula) is not None


def _spelled_out(text: str) -> str:
    """With `1e-3` and `5 million` as plain decimals, and `or` as a comma."""

    def decimal(number: re.Match[str], power: int) -> str:
        return format(Decimal(f"{number['digits'].replace(',', '')}e{power}"), "f")

    text = _SCIENTIFIC.sub(lambda number: decimal(number, int(number["power"])), text)
    text = _SCALED.sub(lambda number: decimal(number, SCALES[number["scale"].lower()]) + (number["text"] or ""), text)
    text = re.sub(r"\\mathrm\{([ei])\}", r" \1", text)
    return re.sub(r",?\s?\\text\{,?\s*(?:or|and)\s*\}", ",", text)


def _parsed(text: str, *, bare: bool) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # math-verify reports its own time-outs as a wrong answer, so they are off and the loop's limit applies.
    if not bare:
        return list(parse(_spelled_out(text), parsing_timeout=None))
    # Outside a box it would read only the first number of `2\sqrt{3}`, as it would if the box didn't parse.
    formula = _VARIABLE_AT_END.sub(r"{\1}", _spelled_out(text))
    formula = re.sub(r"\A(-?\d+) (\d+)/(\d+)\Z", r"\1\\frac{\2}{\3}", formula)
    return list(parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig()], "first_match", "first_match", None))


def _equivalent(expected: list[Any], given: list[Any]) -> bool:
    """math-verify's verdict, with numbers compared by relative size, also in a set, a matrix or an equation."""
    from math_verify import grader

    # It has no setting for this. It rounds to six decimals, so that all small numbers are equal.
    theirs = grader.sympy_numeric_eq
    grader.sympy_numeric_eq = lambda a, b, *digits: _same_size(a, b, theirs(a, b, *digits))
    try:
        return bool(grader.verify(expected, given, timeout_seconds=None))
    finally:
        grader.sympy_numeric_eq = theirs


def _same_size(a: Any, b: Any, equal_when_rounded: bool) -> bool:
    from sympy import Expr, Float, Rational, UnevaluatedExpr  # type: ignore[import-untyped]

    if not (isinstance(a, Expr) and isinstance(b, Expr)) or a.is_Matrix or b.is_Matrix:
        return equal_when_rounded
    decimals = a.atoms(Float) | b.atoms(Float)
    if not decimals:
        is_percentage = a.has(UnevaluatedExpr) or b.has(UnevaluatedExpr)
        return equal_when_rounded and (is_percentage or a.doit().equals(b.doit()) is not False)
    a, b = (each.xreplace({decimal: Rational(str(decimal)) for decimal in decimals}).doit() for each in (a, b))
    if a == b:
        return True
    if not (equal_when_rounded and a.is_number and b.is_number):
        return False
    return bool(abs(a - b).evalf() <= _RELATIVE_ERROR * abs(a).evalf())
