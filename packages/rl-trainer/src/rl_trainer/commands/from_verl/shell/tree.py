"""The syntax tree of a script."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Text:
    text: str
    quoted: bool


@dataclass
class Variable:
    """`$name`, or `${name[index]:-operand}` with any operator. A prefix such as `#` counts as the operator `#name`."""

    name: str
    quoted: bool
    index: str | None = None
    operator: str = ""
    operand: Word | None = None


@dataclass
class Arithmetic:
    """`$((expression))`."""

    expression: Word
    quoted: bool


@dataclass
class Substitution:
    """`$(body)`."""

    body: Block
    quoted: bool


@dataclass
class Assignment:
    name: str
    value: Word
    items: list[Word] | None
    """Those of an array."""
    append: bool
    indexed: bool


@dataclass
class Command:
    line: int
    assignments: list[Assignment]
    words: list[Word]
    redirected: bool
    """Whether its output goes elsewhere."""


@dataclass
class Pipeline:
    stages: Block
    negated: bool


@dataclass
class Chain:
    """`left && right`, or `left || right`."""

    line: int
    left: Statement
    operator: str
    right: Statement


@dataclass
class If:
    line: int
    condition: Block
    then: Block
    otherwise: Block


@dataclass
class Case:
    line: int
    subject: Word
    branches: list[tuple[list[Word], Block]]


@dataclass
class For:
    line: int
    name: str
    items: list[Word]
    body: Block


@dataclass
class While:
    line: int
    condition: Block
    until: bool
    body: Block


@dataclass
class Group:
    body: Block
    subshell: bool


@dataclass
class Function:
    name: str
    body: Statement


@dataclass
class Test:
    """`[[ words ]]`."""

    words: list[Word]


@dataclass
class Calculation:
    """`(( expression ))`."""

    line: int
    expression: Word


Word = list[Text | Variable | Arithmetic | Substitution]
Statement = Command | Pipeline | Chain | If | Case | For | While | Group | Function | Test | Calculation
Block = list[Statement]
