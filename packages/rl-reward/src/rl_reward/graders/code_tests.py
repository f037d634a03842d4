"""Reads a row's `tests`: Python statements, or cases of input and output."""

import ast
import builtins
import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_reward.graders.references import UnreadableReference

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class UnreadableTests(UnreadableReference):
    def __init__(self, problem: str) -> None:
        ValueError.__init__(self, f"can't use the row's `tests`: {problem}")
        self.problem = problem


@dataclass(frozen=True)
class Case:
    """What a script is given on stdin, and what it must print."""

    input: str
    output: str


@dataclass(frozen=True)
class Statements:
    sources: list[str]
    names: list[str]
    """The names that the program may supply."""
    modules: list[str]
    """The standard modules that they use without an import, as in `math.isclose`."""


def read_tests(column: Any) -> tuple[Statements | None, list[Case]]:
    """The column is a list, that list as JSON, or one text of statements."""
    if isinstance(column, str):
        with suppress(ValueError):
            column = json.loads(column)
    items = column.tolist() if hasattr(column, "tolist") else column
    items = [items] if isinstance(items, str | Mapping) else items
    if not isinstance(items, list | tuple) or not items:
        raise UnreadableTests("there are none")
    sources = [item for item in items if isinstance(item, str)]
    cases = [_case(item, number) for number, item in enumerate(items, 1) if not isinstance(item, str)]
    return _statements(sources) if sources else None, cases


def _case(item: Any, number: int) -> Case:
    match item:
        case {"input": str() | int() | float() | None as given, "output": str() | int() | float() as expected}:
            return Case("" if given is None else str(given), str(expected))
    raise UnreadableTests(f"test {number} is neither a statement nor {{input, output}} with a text in each")


def _statements(sources: list[str]) -> Statements:
    trees = [_parse(source, number) for number, source in enumerate(sources, 1)]
    top = [statement for tree in trees for statement in tree.body]
    if not any(map(_runs_something, top)):
        raise UnreadableTests("they assert and call nothing, so every program would pass")
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    bound |= {node.name for node in nodes if isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    used = {name.id for name in names if not name.id.startswith("__")}
    modules = (used & sys.stdlib_module_names) - bound - {name.id for name in names if name not in owners}
    theirs = used - modules
    # A program can't replace `sorted` or `abs`, unless what the tests ask for has such a name.
    if theirs - bound - vars(builtins).keys():
        theirs -= vars(builtins).keys()
    return Statements(sources, sorted(theirs), sorted(modules))


def _parse(source: str, number: int) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UnreadableTests(f"statement {number} isn't Python ({error})") from None


def _runs_something(statement: ast.stmt) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return False
    return any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in ast.walk(statement))
