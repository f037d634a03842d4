"""Bash's arithmetic and its tests. Each gives None for what the script's text doesn't decide."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from rl_trainer.commands.from_verl.shell.gaps import known


def _divide(left: int, right: int) -> int:
    """Rounds toward zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {name: getattr(operator, name[1:]) for name in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")}


def calculate(expression: str, variable: Callable[[str], str]) -> int | None:
    """The value of `$((expression))`. Python parses it, since the operators above bind alike in both languages."""

    def parsed(text: str) -> int:
        plain = known(text)
        if plain is None or re.search(r"\+\+|--|#|//", plain):
            raise ValueError(text)
        plain = " ".join(plain.replace("&&", " and ").replace("||", " or ").split())
        return value(ast.parse(plain or "0", mode="eval").body)

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                result = number
            case ast.Name(id=name):
                result = parsed(variable(name))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                result = _OPERATIONS[type(op)](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                result = _OPERATIONS[type(sign)](value(operand))
            case ast.BoolOp(joint, operands):
                result = (all if isinstance(joint, ast.And) else any)(map(value, operands))
            case _:
                raise ValueError(node)
        if not isinstance(result, int) or abs(result) >= 1 << 63:
            raise ValueError(result)
        return int(result)

    try:
        return parsed(expression)
    except (ValueError, SyntaxError, KeyError, ZeroDivisionError, RecursionError):
        return None


def negation(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def any_of(truths: Iterable[bool | None]) -> bool | None:
    found = set(truths)
    if True in found:
        return True
    return None if None in found else False


def matches(text: str, pattern: str) -> bool | None:
    """Whether the text fits a shell pattern."""
    plain, glob = known(text), known(pattern)
    if glob == "*":
        return True
    return None if plain is None or glob is None else fnmatch.fnmatchcase(plain, glob)


def holds(words: list[str], *, patterns: bool) -> bool | None:
    """The truth of a test. With `patterns`, as in `[[`, the right side of `==` is a pattern."""
    if len(words) == 3 and words[1] in ("=", "==", "!="):
        left, relation, right = words
        if patterns:
            same = matches(left, right)
        else:
            same = None if None in (known(left), known(right)) else known(left) == known(right)
        return negation(same) if relation == "!=" else same
    if sides := _split_at(words, ("||", "-o")):
        return any_of(holds(side, patterns=patterns) for side in sides)
    if sides := _split_at(words, ("&&", "-a")):
        return negation(any_of(negation(holds(side, patterns=patterns)) for side in sides))
    match words:
        case []:
            return False
        case [text] | ["-n", text]:
            plain = known(text)
            return None if plain is None else bool(plain)
        case ["-z", text]:
            return negation(holds([text], patterns=patterns))
        case ["!", *rest]:
            return negation(holds(rest, patterns=patterns))
        case ["(", *inner, ")"]:
            return holds(inner, patterns=patterns)
        case [left, relation, right] if relation in _COMPARISONS:
            numbers = [known(left) or "", known(right) or ""]
            if all(re.fullmatch(r"-?\d{1,18}", number) for number in numbers):
                return bool(_COMPARISONS[relation](*map(int, numbers)))
    return None  # Files, for one, may differ where the run starts.


def _split_at(words: list[str], joints: tuple[str, str]) -> tuple[list[str], list[str]] | None:
    depth = 0
    for at, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if depth == 0 and word in joints and 0 < at < len(words) - 1:
            return words[:at], words[at + 1 :]
    return None
