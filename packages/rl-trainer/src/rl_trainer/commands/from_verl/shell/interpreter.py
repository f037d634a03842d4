"""Follows a script's assignments, branches and loops, and lists the programs that it would start.

A status is True, False, or None where only running a program would tell. Then each way is followed, and a variable on
which they disagree becomes unknown.
"""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from rl_config import ConfigError
from rl_trainer.commands.from_verl.shell import tree
from rl_trainer.commands.from_verl.shell.conditions import any_of, holds, matches, negation
from rl_trainer.commands.from_verl.shell.expansion import MAX_VALUE_LENGTH, Expander, Variables
from rl_trainer.commands.from_verl.shell.gaps import Gaps, known
from rl_trainer.commands.from_verl.shell.parser import DECLARATIONS, parse

MAX_STEPS = 20_000

Status = bool | None

# Kept among the variables, under names that a script can't use, so that branches merge them too.
_OUTPUT, _DOUBT = " output", " doubt"
_NPU_PROBE = re.compile(r"python\S* -c import torch_npu|(command -v |which )?npu-smi.*")
_CHANGED_BY_ARITHMETIC = re.compile(r"(\w+)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*(\w+)")


@dataclass
class Reading:
    commands: list[tuple[int, list[str]]] = field(default_factory=list)
    """The line and the arguments of each program."""
    gaps: Gaps = field(default_factory=Gaps)
    notes: list[str] = field(default_factory=list)
    exit_line: int | None = None
    """Where the script stops early."""
    changes_folder: bool = False


def read_script(text: str, environment: Mapping[str, str]) -> Reading:
    interpreter = _Interpreter(environment)
    try:
        interpreter.block(parse(text))
    except _Jump as jump:
        interpreter.reading.exit_line = jump.line
    except RecursionError:
        raise ConfigError("The verl script nests or recurses too deeply to be read.") from None
    interpreter.reading.changes_folder = interpreter.variables.get("PWD") != [os.getcwd()]
    return interpreter.reading


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, line: int, status: Status) -> None:
        self.kind, self.line, self.status = kind, line, status


class _Interpreter:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.reading = Reading()
        self._gaps = self.reading.gaps
        self.variables: Variables = {name: [value] for name, value in environment.items()} | {"PWD": [os.getcwd()]}
        self._expand = Expander(self.variables, self._gaps, self._output_of)
        self._functions: dict[str, tree.Statement] = {}
        self._shadowed: list[dict[str, list[str]]] = []
        """For each function that is running: the outer values of its local variables."""
        self._steps = 0

    def block(self, statements: tree.Block) -> Status:
        status: Status = True
        for statement in statements:
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise ConfigError(f"The verl script takes more than {MAX_STEPS:,} steps to read, which is the limit.")
            status = self._statement(statement)
        return status

    def _statement(self, statement: tree.Statement) -> Status:
        match statement:
            case tree.Command():
                return self._command(statement)
            case tree.Pipeline(stages, negated):
                status = self.block(stages) if len(stages) == 1 else self._pipe(stages)
                return negation(status) if negated else status
            case tree.Chain(line, left, operator, right):
                status = self.block([left])
                if status is None:
                    return self._either(line, [right], [])
                return self.block([right]) if status == (operator == "&&") else status
            case tree.If(line, condition, then, otherwise):
                status = self.block(condition)
                if status is None:
                    return self._either(line, then, otherwise)
                return self.block(then if status else otherwise)
            case tree.Case():
                return self._case(statement)
            case tree.For():
                return self._for(statement)
            case tree.While(line, condition, until, body):
                return True if self.block(condition) is until else self._repeat(line, body)
            case tree.Group(body, subshell):
                return self._subshell(body) if subshell else self.block(body)
            case tree.Function(name, body):
                self._functions[name] = body
                return True
            case tree.Test(words):
                return self._test(words)
            case tree.Calculation(line, expression):
                if self._forget_changed(line, self._expand.text(expression)):
                    return None
                number = known(self._expand.number(expression))
                return None if number is None else number != "0"

    def _restore(self, variables: Variables) -> None:
        self.variables.clear()
        self.variables.update(variables)

    def _either(self, line: int, *ways: tree.Block) -> Status:
        """Follows each way from the same start, and keeps what they agree on."""
        mark = self._gaps.unknown(f"the condition in line {line}")
        start, ends = dict(self.variables), []
        for way in ways:
            self._restore(start)
            try:
                self.block(way)
            except _Jump as jump:
                if jump.kind == "exit":
                    continue
                self.variables[_DOUBT] = [mark]  # The rest of the function or loop may be skipped.
            ends.append(dict(self.variables))
        if not ends:
            raise _Jump("exit", line, None)
        names = {name for end in ends for name in end}
        self._restore({name: _merged([end.get(name, []) for end in ends], mark) for name in names})
        return None

    def _repeat(self, line: int, body: tree.Block) -> Status:
        """A loop with an unknown number of rounds. The second round shows what depends on the first."""
        doubt = self.variables.get(_DOUBT, [])
        for _ in range(2):
            self._either(line, body, [])
        self.variables[_DOUBT] = doubt
        return None

    def _subshell(self, body: tree.Block) -> Status:
        outer = dict(self.variables)
        try:
            return self.block(body)
        except _Jump as jump:
            return jump.status
        finally:
            self._restore(outer | {_OUTPUT: self.variables.get(_OUTPUT, [])})

    def _pipe(self, stages: tree.Block) -> Status:
        for stage in stages[:-1]:
            self._output_of([stage])
        return self._subshell(stages[-1:])

    def _output_of(self, body: tree.Block) -> str:
        outer = self.variables.pop(_OUTPUT, [])
        self._subshell(body)
        output, self.variables[_OUTPUT] = self.variables[_OUTPUT], outer
        return "".join(output).rstrip("\n")

    def _case(self, case: tree.Case) -> Status:
        subject, ways = self._expand.text(case.subject), []
        for patterns, body in case.branches:
            fits = any_of(matches(subject, self._expand.pattern(pattern)) for pattern in patterns)
            if fits is not False:
                ways.append(body)
            if fits:
                break
        else:
            ways.append([])
        return self.block(ways[0]) if len(ways) == 1 else self._either(case.line, *ways)

    def _for(self, loop: tree.For) -> Status:
        items = self._expand.fields(loop.items)
        if any(known(item) is None or re.search(r"[*?{]", item) for item in items):
            self.variables[loop.name] = [self._gaps.unknown(f"the loop in line {loop.line}")]
            return self._repeat(loop.line, loop.body)
        doubt = self.variables.get(_DOUBT, [])
        for item in items:
            self._set(loop.name, [item])
            try:
                self.block(loop.body)
            except _Jump as jump:
                if jump.kind == "break":
                    break
                if jump.kind != "continue":
                    raise
        self.variables[_DOUBT] = doubt
        return True

    def _test(self, words: list[tree.Word]) -> Status:
        texts: list[str] = []
        for word in words:
            is_pattern = bool(texts) and texts[-1] in ("=", "==", "!=")
            texts.append(self._expand.pattern(word) if is_pattern else self._expand.text(word))
        return holds(texts, patterns=True)

    def _forget_changed(self, line: int, expression: str) -> bool:
        """Makes the variables unknown to which an arithmetic expression assigns, and says whether there are any."""
        names = [before or after for before, after in _CHANGED_BY_ARITHMETIC.findall(expression)]
        for name in names:
            self.variables[name] = [self._gaps.unknown(f"the arithmetic in line {line}")]
        return bool(names)

    def _set(self, name: str, items: list[str], *, append: bool = False) -> None:
        doubt = "".join(self.variables.get(_DOUBT, [])[:1])
        items = (self.variables.get(name, []) if append else []) + [item + doubt for item in items]
        if len(items) + sum(map(len, items)) > MAX_VALUE_LENGTH:
            raise ConfigError(f"{name.strip()} in the verl script is longer than 1 MiB, which is the limit.")
        self.variables[name] = items

    def _assign(self, assignment: tree.Assignment, line: int) -> None:
        name, before = assignment.name, self.variables.get(assignment.name) or [""]
        if assignment.indexed:
            mark = self._gaps.unknown(f"the assignment in line {line}")
            self._set(name, [item + mark for item in [*before, self._expand.text(assignment.value)]])
        elif assignment.items is not None:
            self._set(name, self._expand.fields(assignment.items), append=assignment.append)
        else:
            text = self._expand.text(assignment.value)
            self._set(name, [before[0] + text if assignment.append else text, *before[1:]])

    def _command(self, command: tree.Command) -> Status:
        words = self._expand.fields(command.words)
        if not words or words[0] in DECLARATIONS:
            if self._shadowed and words and words[0] in ("local", "declare", "typeset"):
                for name in [*words[1:], *(assignment.name for assignment in command.assignments)]:
                    self._shadowed[-1].setdefault(name, self.variables.get(name, []))
                self.variables.update({name: [] for name in words[1:]})
            for assignment in command.assignments:
                self._assign(assignment, command.line)
            substitutes = any(isinstance(part, tree.Substitution) for one in command.assignments for part in one.value)
            return None if substitutes else True
        if words[0] in self._functions:
            return self._call(command, words)
        status, output = self._builtin(command.line, words)
        if output and not command.redirected:
            self._set(_OUTPUT, [output], append=True)
        return status

    def _call(self, command: tree.Command, words: list[str]) -> Status:
        shadowed = ["@", _DOUBT, *(assignment.name for assignment in command.assignments)]
        self._shadowed.append({name: self.variables.get(name, []) for name in shadowed})
        for assignment in command.assignments:
            self._assign(assignment, command.line)
        self.variables["@"] = words[1:]
        try:
            status = self.block([self._functions[words[0]]])
        except _Jump as jump:
            if jump.kind != "return":
                raise
            status = jump.status
        finally:
            in_doubt = self.variables.get(_DOUBT)
            self.variables.update(self._shadowed.pop())
        return None if in_doubt else status

    def _builtin(self, line: int, words: list[str]) -> tuple[Status, str]:
        """The status and output of a command. Only what needs no program is worked out."""
        match words:
            case [":" | "true" | "false" as name, *_]:
                return name != "false", ""
            case ["[", *test, "]"] | ["test", *test]:
                return holds(test, patterns=False), ""
            case ["exit" | "return" | "break" | "continue" as kind, *code]:
                raise _Jump(kind, line, holds([*code, "-eq", "0"], patterns=False) if code else None)
            case ["echo", *texts] if not (texts and texts[0].startswith("-")):
                return True, " ".join(texts) + "\n"
            case ["pwd"]:
                return True, "".join(self.variables.get("PWD", []))
            case ["basename" | "dirname" as name, path] if known(path):
                head, tail = os.path.split(path.rstrip("/"))
                return True, tail if name == "basename" else head or "."
            case ["date", form] if re.fullmatch(r"\+([\w.:-]|%[YymdHMSFT])*", form):
                return True, time.strftime(form[1:])
            case ["set", "--", *arguments]:
                self.variables["@"] = arguments
            case ["shift", *count] if "".join(count).isdecimal() or not count:
                self.variables["@"] = self.variables.get("@", [])[int(count[0]) if count else 1 :]
            case ["unset", *names]:
                self.variables.update({name: [] for name in names})
            case ["let", *expressions]:
                self._forget_changed(line, " ".join(expressions))
            case ["read" | "mapfile" | "readarray" | "getopts", *names] | ["printf", "-v", *names]:
                mark = self._gaps.unknown(f"`{words[0]}` in line {line}")
                self.variables.update({name: [mark] for name in names if name.isidentifier()})
            case ["cd" | "pushd", *_]:
                self.variables["PWD"] = [self._gaps.unknown(f"the folder that line {line} changes to")]
            case ["source" | ".", file, *_]:
                self.reading.notes.append(
                    f"Line {line} reads {self._gaps.shown(file)}, whose variables are not applied."
                )
            case ["eval", *texts]:
                return self.block(parse("\n" * (line - 1) + " ".join(texts))), ""
            case [*_, "bash" | "sh", "-c" | "-lc", text]:
                return self._subshell(parse("\n" * (line - 1) + text)), ""
            case _ if _NPU_PROBE.fullmatch(" ".join(words)):
                self.reading.notes.append(f"Line {line} looks for an Ascend NPU. It is taken to find none.")
                return False, ""
            case _:
                self.reading.commands.append((line, words))
                return None, self._gaps.unknown(f"what `{self._gaps.shown(words[0])}` prints in line {line}")
        return None, ""


def _merged(values: list[list[str]], mark: str) -> list[str]:
    """An array with the items that all values begin with, and then each other one, marked as unknown."""
    common = 0
    for items in zip(*values, strict=False):
        if len(set(items)) > 1:
            break
        common += 1
    others = dict.fromkeys(item for value in values for item in value[common:])
    return values[0][:common] + [item if known(item) is None else item + mark for item in others]
