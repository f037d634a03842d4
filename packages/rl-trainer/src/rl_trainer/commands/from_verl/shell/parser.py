"""Parses Bash, as far as launch scripts use it.

The libraries fall short on just these: bashlex has no arrays, `case` or arithmetic, and tree-sitter's grammar splits
`key=$a/$b-c` in two and fails on `${n:-$(((a + b) * 2))}`.
"""

import re
from typing import NoReturn

from rl_config import ConfigError
from rl_trainer.commands.from_verl.shell import tree
from rl_trainer.commands.from_verl.shell.tree import Block, Statement, Text, Word

DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_DECLARING_WORDS: list[Word] = [[Text(name, False)] for name in DECLARATIONS]

_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_END = r"(?=[\s;&|()<>]|\Z)"
_WORD_ENDS = " \t\n;&|()<>"
# People leave spaces after the backslash that continues a line.
_CONTINUATION = r"\\[ \t]*\n"
_BLOCK_END = rf"\Z|\)|;;|;&|(then|elif|else|fi|do|done|esac|\}}){_END}"
_REDIRECTION = r"(\d*)(<<<|<<-?|&>>?|>>|[<>]&|>\||[<>])(?!\()"


def parse(text: str) -> Block:
    parser = _Parser(text)
    block = parser.block()
    parser.expect(r"\Z", "the end of a command")
    return block


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._documents: list[str] = []
        """The closing words of the here-documents that begin after this line."""

    def block(self) -> Block:
        statements = []
        self._skip_lines()
        while not self._peek(_BLOCK_END):
            statements.append(self._chain())
            self._token(r";(?![;&])|&")
            self._skip_lines()
        return statements

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        return self._token(pattern) or self._fail(what)

    def _fail(self, expected: str) -> NoReturn:
        raise ConfigError(f"Can't read the verl script, line {self._line()}: expected {expected}.")

    def _line(self) -> int:
        return self._text.count("\n", 0, self._at) + 1

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._peek(pattern):
            self._at = found.end()
        return found

    def _skip_blanks(self) -> None:
        self._take(rf"([ \t]|{_CONTINUATION})*(#.*)?")

    def _token(self, pattern: str) -> re.Match[str] | None:
        self._skip_blanks()
        return self._take(pattern)

    def _keyword(self, word: str) -> None:
        self._skip_lines()
        self.expect(re.escape(word) + _END, f"`{word}`")

    def _skip_lines(self) -> None:
        while self._token(r"\n"):
            while self._documents:
                self._take(rf"(?ms).*?(^\t*{re.escape(self._documents.pop(0))}$|\Z)")

    def _chain(self) -> Statement:
        line, left = self._line(), self._pipeline()
        while operator := self._token(r"&&|\|\|"):
            self._skip_lines()
            left = tree.Chain(line, left, operator[0], self._pipeline())
        return left

    def _pipeline(self) -> Statement:
        negated = bool(self._token(r"!\s"))
        stages = [self._statement()]
        while self._token(r"\|(?!\|)&?"):
            self._skip_lines()
            stages.append(self._statement())
        return tree.Pipeline(stages, negated) if negated or len(stages) > 1 else stages[0]

    def _statement(self) -> Statement:
        self._skip_blanks()
        if statement := self._compound(self._line()):
            while self._redirection() is not None:
                pass
            return statement
        return self._command()

    def _compound(self, line: int) -> Statement | None:
        if self._take(f"if{_END}"):
            return self._if(line)
        if self._take(f"case{_END}"):
            return self._case(line)
        if self._take(f"for{_END}"):
            return self._for(line)
        if loop := self._take(f"(while|until){_END}"):
            return tree.While(line, self.block(), loop[0] == "until", self._loop_body())
        if self._take(r"\[\[\s"):
            return self._test()
        if self._take(r"\(\("):
            return tree.Calculation(line, self._arithmetic())
        if opening := self._take(r"\(|\{\s"):
            group = tree.Group(self.block(), subshell=opening[0] == "(")
            self.expect(r"\)" if group.subshell else r"\}", "a closing bracket")
            return group
        if function := self._take(r"function\s+([\w-]+)(?:\s*\(\))?|([\w-]+)[ \t]*\(\)"):
            self._skip_lines()
            return tree.Function(function[1] or function[2], self._statement())
        return None

    def _if(self, line: int) -> tree.If:
        condition = self.block()
        self._keyword("then")
        then = self.block()
        if self._take(f"elif{_END}"):
            return tree.If(line, condition, then, [self._if(self._line())])
        otherwise = self.block() if self._take(f"else{_END}") else []
        self._keyword("fi")
        return tree.If(line, condition, then, otherwise)

    def _case(self, line: int) -> tree.Case:
        case = tree.Case(line, self._required_word(), [])
        self._keyword("in")
        self._skip_lines()
        while not self._take(f"esac{_END}"):
            self._take(r"\(")
            patterns = [self._required_word()]
            while self._token(r"\|"):
                patterns.append(self._required_word())
            self.expect(r"\)", "`)` after a pattern")
            case.branches.append((patterns, self.block()))
            self.expect(r";;(?!&)|(?=esac)", "`;;` or `esac`")
            self._skip_lines()
        return case

    def _for(self, line: int) -> Statement:
        if self._token(r"\(\("):
            return tree.While(line, [tree.Calculation(line, self._arithmetic())], False, self._loop_body())
        name = self.expect(_NAME, "a variable after `for`")[0]
        items: list[Word] = [[tree.Variable("@", quoted=True)]]
        if self._token(f"in{_END}"):
            items = list(iter(self._word, []))
        return tree.For(line, name, items, self._loop_body())

    def _loop_body(self) -> Block:
        self._token(";")
        self._keyword("do")
        body = self.block()
        self._keyword("done")
        return body

    def _test(self) -> tree.Test:
        words: list[Word] = []
        self._skip_lines()
        while not self._token(rf"\]\]{_END}"):
            if self._take("=~"):
                self._skip_blanks()
                words += [[Text("=~", False)], self._parts(" \t\n", quoted=False)]
            elif operator := self._take(r"&&|\|\||[()<>]"):
                words.append([Text(operator[0], False)])
            else:
                words.append(self._required_word())
            self._skip_lines()
        return tree.Test(words)

    def _command(self) -> tree.Command:
        start, command = self._at, tree.Command(self._line(), [], [], redirected=False)
        while True:
            declares = not command.words or command.words[0] in _DECLARING_WORDS
            if (takes_output := self._redirection()) is not None:
                command.redirected |= takes_output
            elif declares and (assignment := self._assignment()):
                command.assignments.append(assignment)
            elif word := self._word():
                command.words.append(word)
            elif self._at == start or self._peek(r"\("):
                self._fail("a command, or quotes around the text here")
            else:
                return command

    def _redirection(self) -> bool | None:
        """Passes over one, and says whether it takes the standard output. None if there is none."""
        if not (found := self._token(_REDIRECTION)):
            return None
        target = self._required_word()
        if found[2] in ("<<", "<<-"):
            self._documents.append("".join(part.text for part in target if isinstance(part, Text)))
        return ">" in found[2] and found[1] in ("", "1")

    def _assignment(self) -> tree.Assignment | None:
        if not (found := self._token(rf"({_NAME})(\[[^\]\n]*\])?(\+?)=")):
            return None
        assignment = tree.Assignment(found[1], [], None, append=bool(found[3]), indexed=bool(found[2]))
        if not self._take(r"\("):
            assignment.value = self._parts(_WORD_ENDS, quoted=False)
            return assignment
        assignment.items = []
        self._skip_lines()
        while not self._take(r"\)"):
            assignment.items.append(self._word() or self._fail("`)` at the end of an array"))
            self._skip_lines()
        return assignment

    def _required_word(self) -> Word:
        return self._word() or self._fail("a word")

    def _word(self) -> Word:
        self._skip_blanks()
        if self._take(r"[<>]\("):
            return [self._substitution(quoted=False)]
        return self._parts(_WORD_ENDS, quoted=False)

    def _parts(self, ends: str, *, quoted: bool) -> Word:
        """The parts of a word, up to one of the characters in `ends`."""
        parts: Word = []
        while self._at < len(self._text) and self._text[self._at] not in ends:
            if self._take(_CONTINUATION):
                continue
            if escaped := self._take(r'\\([$`"\\])' if quoted else r"\\(.)"):
                parts.append(Text(escaped[1], True))
            elif self._take('"'):
                parts += self._parts('"', quoted=True) or [Text("", True)]
                self.expect('"', "a closing double quote")
            elif not quoted and (opening := self._take(r"\$?'")):
                inner = self._take(r"(?s)((?:[^'\\]|\\.)*)'" if "$" in opening[0] else r"([^']*)'")
                text = (inner or self._fail("a closing single quote"))[1]
                if "$" in opening[0]:
                    text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
                parts.append(Text(text, True))
            elif expansion := self._expansion(quoted):
                parts.append(expansion)
            else:
                plain = self._take(rf"""(?s).[^\\"'$`{re.escape(ends)}]*""")
                assert plain
                parts.append(Text(plain[0], quoted))
        return parts

    def _expansion(self, quoted: bool) -> tree.Variable | tree.Arithmetic | tree.Substitution | None:
        if self._take(r"\$\(\("):
            return tree.Arithmetic(self._arithmetic(), quoted)
        if self._take(r"\$\("):
            return self._substitution(quoted)
        if found := self._take(r"`([^`]*)`"):
            return tree.Substitution(parse("\n" * (self._line() - 1) + found[1]), quoted)
        if found := self._take(rf"\$({_NAME}|[\d@*#?$!])"):
            return tree.Variable(found[1], quoted)
        if self._peek(r"\$\{\w+(\.\w+)+[:}]"):  # Hydra's interpolation, which Bash would refuse.
            return None
        if found := self._take(
            rf"\$\{{([#!]?)({_NAME}|\d+|[@*#?])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|[^}}]?)"
        ):
            prefix, name, index, operator = found.groups()
            operand = self._parts("}", quoted=quoted)
            self.expect(r"\}", "`}`")
            return tree.Variable(name, quoted, index, f"{prefix}name{operator}" if prefix else operator, operand)
        return None

    def _substitution(self, quoted: bool) -> tree.Substitution:
        body = self.block()
        self.expect(r"\)", "`)`")
        return tree.Substitution(body, quoted)

    def _arithmetic(self) -> Word:
        """The expression after `((`."""
        parts: Word = []
        depth = 0
        while True:
            parts += self._parts("()", quoted=True)
            if depth == 0 and self._take(r"\)\)"):
                return parts
            bracket = (self._take(r"[()]") or self._fail("`))`"))[0]
            depth += 1 if bracket == "(" else -1
            parts.append(Text(bracket, True))
