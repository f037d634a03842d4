"""The script that runs test statements against a program, inside a sandbox. It needs only Python 3.10's library.

The tests and the program never share a process. This script forks before it reads anything, and sends the child the
program alone. The parent runs the tests, in which each of the program's names stands for something in the child. Plain
data crosses by value, so it is the parent's own lists and numbers that are compared. Anything else stays where it is,
and the other side gets a `Remote`.

stdin is a JSON object of `token`, `code`, `tests`, `names` and `modules`. stdout, which the child doesn't have, gets
lines that begin with the token: `started`, and then `passed` or `lacks MODULE`. A program that fails gets no line.
"""

import sys

# Where Python puts this script's folder first on the path, the program could plant a module there.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import builtins
import json
import operator
import os
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable

# Importing typing would take longer than everything else here.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn
else:
    Any = NoReturn = object

PROGRAM, TESTS = "solution", "__tests__"
_SIGKILL, _PR_SET_DUMPABLE = 9, 4

# A subclass comes before its base.
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
# Values that their class makes again from these attributes, and the module of the class.
_RECORDS = {
    "complex": ("builtins", "real imag"),
    "range": ("builtins", "start stop step"),
    "slice": ("builtins", "start stop step"),
    "Fraction": ("fractions", "numerator denominator"),
    "date": ("datetime", "year month day"),
    "datetime": ("datetime", "year month day hour minute second microsecond tzinfo"),
    "time": ("datetime", "hour minute second microsecond tzinfo"),
    "timedelta": ("datetime", "days seconds microseconds"),
}
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict, object)
_MUTABLE = (list, dict, set, deque, bytearray)
_BINARY = "add sub mul truediv floordiv mod pow matmul lt le gt ge".split()
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, keywords, *arguments: function(*arguments, **keywords),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    **{name: getattr(builtins, name) for name in "getattr setattr iter next len bool hash str repr".split()},
    **{name: getattr(operator, name) for name in [*_BINARY, *"eq neg getitem setitem delitem contains".split()]},
}


class Remote:
    """An object of the other process. It equals no plain value, and so is never told which one was expected."""

    _peer: "Peer"
    _number: int

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._peer.ask("call", self, keywords, *arguments)

    def __getattr__(self, name: str) -> Any:
        # Libraries trust what they find under such names as `__array_interface__`.
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Remote):
            return False
        equals_anything = self._peer.ask("eq", self, object()) is True
        return not equals_anything and self._peer.ask("eq", self, other) is True

    def __hash__(self) -> int:
        return int(self._peer.ask("hash", self))


def _forward(operation: str) -> None:
    def method(self: Remote, *operands: Any) -> Any:
        # Or an object could answer `abs(result - 2) < 0.01` with whatever passes.
        if operation in _BINARY and operation not in ("mul", "truediv") and not isinstance(operands[0], Remote):
            return NotImplemented
        return self._peer.ask(operation, self, *operands)

    setattr(Remote, f"__{operation}__", method)


for _operation in _OPERATIONS.keys() - {"call", "getattr", "eq", "hash"}:
    _forward(_operation)


class Peer:
    """One process's end of the line to the other. While it waits for an answer, it answers the other's requests."""

    def __init__(self, reader: int, writer: int, *, is_tests: bool, end: Callable[[], NoReturn]) -> None:
        self._reader, self._writer, self._is_tests, self._end = open(reader), open(writer, "w"), is_tests, end  # noqa: SIM115
        self._exported: dict[int, Any] = {}
        self._imported: dict[int, Any] = {}

    def ask(self, operation: str, *operands: Any) -> Any:
        request = ["do", operation, *map(self._encode, operands)]
        try:
            self._send(request)
            kind, value, changes = self.serve()
            value = self._decode(value)
            for index, content in changes:
                _refill(operands[index], self._decode(content))
            if kind != "value":
                value = _exception(*value, may_stop=operation == "next")
        except BaseException:
            # The other side has gone or talks nonsense. No `except` in a test may take that for an expected error.
            self._end()
        if kind != "value":
            raise value
        return value

    def serve(self) -> Any:
        """Answers requests until a message comes that is none, and returns that."""
        while (message := json.loads(self._reader.readline()))[0] == "do":
            operation, operands = message[1], [self._decode(operand) for operand in message[2:]]
            before = {at: self._encode(operand) for at, operand in enumerate(operands) if isinstance(operand, _MUTABLE)}
            try:
                if self._is_tests and not _is_harmless(operation, operands):
                    raise AttributeError(f"The program may not use `{operation}` on this object of the tests.")
                kind, value = "value", self._encode(_OPERATIONS[operation](*operands))
            except Exception as error:
                kind, value = "error", self._encode((type(error), error.args))
            after = {at: self._encode(operands[at]) for at in before}
            self._send([kind, value, [[at, content] for at, content in after.items() if content != before[at]]])
        return message

    def share(self, value: Any) -> None:
        self._send(["shared", self._encode(value)])

    def receive_shared(self) -> Any:
        return self._decode(self.serve()[1])

    def _send(self, message: list[Any]) -> None:
        print(json.dumps(message), file=self._writer, flush=True)

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is Remote:
            return ["yours", value._number]
        if kind is int and value.bit_length() > 64:
            return ["int", hex(value)]  # Python refuses to write very long numbers in decimal.
        if value is None or issubclass(kind, (bool, int, float, str)):
            return value
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", list(kind._fields), *map(self._encode, value)]
        if kind.__module__ not in (PROGRAM, TESTS):
            for name, mapping in _MAPPINGS.items():
                if issubclass(kind, mapping):
                    return [name, *map(self._encode, value.items())]
            for name, sequence in _SEQUENCES.items():
                if issubclass(kind, sequence):
                    return [name, *map(self._encode, value)]
        if kind.__name__ in _RECORDS and kind.__module__ == _RECORDS[kind.__name__][0]:
            return [kind.__name__, *(self._encode(getattr(value, name)) for name in _RECORDS[kind.__name__][1].split())]
        if (kind.__module__, kind.__name__) == ("decimal", "Decimal"):
            return ["Decimal", str(value)]
        if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return self._encode(value.item())
        if _is_shared_type(value):
            return ["builtin", value.__name__]
        self._exported[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["exception", id(value), value.__name__, self._encode(base)]
        return ["object", id(value)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, *items = data
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(self._decode, items))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(map(self._decode, items)))
        if tag in _RECORDS:
            return getattr(__import__(_RECORDS[tag][0]), tag)(*map(self._decode, items))
        match data:
            case ["yours", int(number)]:
                return self._exported[number]
            case ["object", int(number)]:
                return self._imported.setdefault(number, Remote(self, number))
            case ["exception", int(number), str(name), base] if issubclass(base := self._decode(base), Exception):
                return self._imported.setdefault(number, type(name, (base,), {}))
            case ["builtin", str(name)] if _is_shared_type(kind := getattr(builtins, name)):
                return kind
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["Decimal", str(digits)]:
                return __import__("decimal").Decimal(digits)
            case ["namedtuple", list(fields), *values]:
                return namedtuple("Record", fields, rename=True)(*map(self._decode, values))
        raise ValueError(f"No value has the tag {tag!r}.")


def _is_shared_type(value: Any) -> bool:
    """Whether it is a built-in class that both sides may name."""
    is_built_in = isinstance(value, type) and getattr(builtins, value.__name__, None) is value
    return is_built_in and (value in _PLAIN_TYPES or issubclass(value, Exception))


def _is_harmless(operation: str, operands: list[Any]) -> bool:
    """Whether the program may do this to what the tests gave it. Most attributes lead on to the tests' globals."""
    if operation not in ("getattr", "setattr"):
        return True
    target, name = operands[:2]
    return type(target).__module__ == TESTS and not name.startswith("_")


def _refill(container: Any, content: Any) -> None:
    """Repeats what the other side did to its copy of an argument."""
    if not isinstance(container, _MUTABLE):
        raise TypeError("Only a container can have changed.")
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(content)
    else:
        container.extend(content)


def _exception(kind: Any, arguments: tuple[Any, ...], *, may_stop: bool) -> Exception:
    if not issubclass(kind, Exception):
        raise TypeError("Only an exception can be raised.")
    # It would quietly end a loop such as `all(map(check, cases))`.
    if issubclass(kind, StopIteration) and not may_stop:
        kind = RuntimeError
    error: Exception = kind.__new__(kind)
    error.args = arguments
    return error


def run_program(reader: int, writer: int) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        peer = Peer(reader, writer, is_tests=False, end=lambda: os._exit(1))
        code = peer.receive_shared()
        # Not `__main__`, so that what the program does only as a script is left out.
        module = sys.modules[PROGRAM] = type(sys)(PROGRAM)
        exec(compile(code, PROGRAM, "exec"), vars(module))
        peer.share(lambda names: {name: vars(module)[name] for name in names if name in vars(module)})
        peer.serve()
    finally:
        os._exit(1)


def run_tests(job: dict[str, Any], peer: Peer) -> None:
    """Returns only if all of them pass."""
    peer.share(job["code"])
    look_up = peer.receive_shared()
    module = sys.modules[TESTS] = type(sys)(TESTS)
    scope, fetched = vars(module), dict[str, Any]()
    scope |= {name: __import__(name) for name in job["modules"]}
    for test in job["tests"]:
        # Anew for each test, since a call may have changed a global. A name that the tests have bound stays theirs.
        names = [name for name in job["names"] if scope.get(name) is fetched.get(name)]
        found = look_up(names)
        fetched |= {name: found[name] for name in names if name in found}
        scope |= {name: fetched[name] for name in names if name in found}
        exec(compile(test, TESTS, "exec"), scope)


def main() -> None:
    (requests, to_program), (answers, to_tests) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.close(to_program)
        os.close(answers)
        run_program(requests, to_tests)
    os.close(requests)
    os.close(to_tests)
    if os.path.exists("/proc/self"):
        # Our own sandbox has no /proc and no ptrace. Elsewhere this closes both to the program, unless it is root.
        __import__("ctypes").CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)

    def end() -> NoReturn:
        os.kill(child, _SIGKILL)
        os._exit(0)

    job = json.load(sys.stdin)

    def report(text: str) -> None:
        os.write(1, f"\n{job['token']} {text}\n".encode())

    report("started")
    try:
        run_tests(job, Peer(answers, to_program, is_tests=True, end=end))
        report("passed")
    except ModuleNotFoundError as error:
        # One that the program raised arrives without a name.
        if error.name:
            report(f"lacks {error.name}")
    finally:
        end()


if __name__ == "__main__":
    main()
