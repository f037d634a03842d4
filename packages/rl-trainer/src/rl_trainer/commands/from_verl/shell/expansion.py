"""Turns a script's words into text, with its variables filled in."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable

from rl_config import ConfigError
from rl_trainer.commands.from_verl.shell import tree
from rl_trainer.commands.from_verl.shell.conditions import calculate
from rl_trainer.commands.from_verl.shell.gaps import Gaps, known

MAX_VALUE_LENGTH = 1 << 20

Variables = dict[str, list[str]]
"""Text is an array of one item. The arguments of a function are under `@`."""

Piece = tuple[str, bool] | None
"""Text, and whether it was quoted. None parts two words."""


class Expander:
    def __init__(self, variables: Variables, gaps: Gaps, output_of: Callable[[tree.Block], str]) -> None:
        self.variables = variables
        self._gaps = gaps
        self._output_of = output_of

    def text(self, word: tree.Word) -> str:
        """The word as one text, as in an assignment."""
        return "".join(piece[0] if piece else " " for piece in self._pieces(word, split=False))

    def pattern(self, word: tree.Word) -> str:
        """The word as a shell pattern, in which what was quoted stands for itself."""
        pieces = (piece or (" ", True) for piece in self._pieces(word, split=False))
        return "".join(glob.escape(text) if quoted else text for text, quoted in pieces)

    def fields(self, words: list[tree.Word]) -> list[str]:
        """The arguments that the words become."""
        fields = []
        for word in words:
            current, quoted = "", False
            for piece in [*self._pieces(word, split=True), None]:
                if piece:
                    current, quoted = current + piece[0], quoted or piece[1]
                    continue
                if quoted or known(current) != "":
                    fields.append(current)
                current, quoted = "", False
        return fields

    def number(self, expression: tree.Word) -> str:
        """The value of an arithmetic expression. It keeps the stand-ins of what went into it."""
        used = [self.text(expression)]

        def variable(name: str) -> str:
            used.append((self.variables.get(name) or [self._gaps.unset(name)])[0])
            return used[-1]

        result = calculate(used[0], variable)
        if result is None:
            cause = self._gaps.cause_in("".join(used))
            return self._gaps.unknown(cause or f"the arithmetic `{self._gaps.shown(used[0]).strip()}`")
        return str(result) + "".join(map(self._gaps.unset, self._gaps.unset_in("".join(used))))

    def _pieces(self, word: tree.Word, *, split: bool) -> list[Piece]:
        pieces: list[Piece] = []
        for part in word:
            if isinstance(part, tree.Text):
                text = part.text
                if not pieces and not part.quoted and re.match(r"~(/|$)", text):
                    text = os.path.expanduser(text)
                pieces.append((text, part.quoted))
                continue
            for piece in self._expanded(part):
                if piece and split and not piece[1]:
                    pieces += _parted(re.split(r"[ \t\n]+", piece[0]), quoted=False)
                else:
                    pieces.append(piece)
        if sum(len(piece[0]) if piece else 1 for piece in pieces) > MAX_VALUE_LENGTH:
            raise ConfigError("A value in the verl script is longer than 1 MiB, which is the limit.")
        return pieces

    def _expanded(self, part: tree.Variable | tree.Arithmetic | tree.Substitution) -> list[Piece]:
        if isinstance(part, tree.Arithmetic):
            return [(self.number(part.expression), part.quoted)]
        if isinstance(part, tree.Substitution):
            return [(self._output_of(part.body), part.quoted)]
        items = self._items(part)
        if re.fullmatch(r":?[-=+?]", part.operator):
            return self._with_default(part, items)
        if part.operator == "#name" and part.index in ("@", "*") and known("".join(items or [])) is not None:
            return [(str(len(items or [])), part.quoted)]
        if items is None:
            is_array = "@" in (part.name, part.index)
            items = [] if is_array else [self._gaps.unset(part.name)]
        if part.operator:
            items = [self._edited(item, part) for item in items]
        if "*" in (part.name, part.index):
            items = [" ".join(items)]
        return _parted(items, quoted=part.quoted)

    def _items(self, variable: tree.Variable) -> list[str] | None:
        """What the variable's name and index select; None if that isn't set."""
        name, arguments = variable.name, self.variables.get("@", [])
        if name in ("@", "*"):
            return arguments or None
        if name == "#":
            return [str(len(arguments))]
        if name in ("0", "?", "$", "!", "BASH_SOURCE", "RANDOM", "HOSTNAME") and name not in self.variables:
            return [self._gaps.unknown(f"${name}")]
        if name.isdecimal():
            return arguments[int(name) - 1 : int(name)] or None
        items = self.variables.get(name)
        if not items or variable.index in ("@", "*"):
            return items or None
        index = variable.index or "0"
        if not index.isdecimal():
            return [self._gaps.unknown(f"${{{name}[{index}]}}")]
        return items[int(index) : int(index) + 1] or None

    def _with_default(self, variable: tree.Variable, items: list[str] | None) -> list[Piece]:
        """`${name:-operand}` and its like."""
        value, kind, operand = known("".join(items or [])), variable.operator[-1], variable.operand or []
        is_set = items is not None and (value != "" or ":" not in variable.operator)
        if value is None and kind == "+":
            return [(self._gaps.unknown(f"${variable.name}"), variable.quoted)]
        if kind == "+":
            return self._pieces(operand, split=False) if is_set else [("", variable.quoted)]
        if is_set:
            return _parted(items or [], quoted=variable.quoted)
        if kind == "?":
            return [(self._gaps.unknown(f"${variable.name}, which the script needs to be set"), variable.quoted)]
        if kind == "=":
            self.variables[variable.name] = [self.text(operand)]
            return [(self.variables[variable.name][0], variable.quoted)]
        return self._pieces(operand, split=False) if operand else [("", variable.quoted)]

    def _edited(self, item: str, variable: tree.Variable) -> str:
        """`${name##pattern}` and its like."""
        text, operator = known(item), variable.operator
        if not text and operator[1:5] != "name":
            return item
        # Within double quotes too, the operand is a pattern.
        pattern = known(self.text(variable.operand or []))
        if text is not None and pattern is not None and len(text) < 1000:
            cuts = range(len(text) + 1)
            if operator in ("#", "##"):
                found = [cut for cut in cuts if fnmatch.fnmatchcase(text[:cut], pattern)] or [0]
                return text[found[0] if operator == "#" else found[-1] :]
            if operator in ("%", "%%"):
                found = [cut for cut in cuts if fnmatch.fnmatchcase(text[cut:], pattern)] or [len(text)]
                return text[: found[-1] if operator == "%" else found[0]]
            if operator in ("/", "//") and (parts := re.fullmatch(r"([^*?\[#%/\\]+)(?:/(.*))?", pattern)):
                return text.replace(parts[1], parts[2] or "", 1 if operator == "/" else -1)
            if operator in ("^^", ",,") and not pattern:
                return text.upper() if operator == "^^" else text.lower()
        return self._gaps.unknown(f"an edit of ${variable.name}")


def _parted(items: list[str], *, quoted: bool) -> list[Piece]:
    """Pieces that make a word of each item."""
    return [piece for item in items for piece in (None, (item, quoted))][1:]
