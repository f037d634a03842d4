"""Checksums of the user's code that a run calls, such as rewards, tools, agents, curricula and losses."""

import ast
import functools
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from rl_config import Config, paths_of, source_settings
from rl_config.storage import Unresolved, stored_tree
from rl_config.support.redaction import redacted
from rl_config.support.task_sets import file_of
from rl_trainer.given import Given, name_of
from rl_trainer.run.files import flatten

_OURS = re.compile(r"rl_(config|controller|engines|reward|rollout|trainer)\b")
# Each version of Python compiles a function in its own way.
_PYTHON = sys.implementation.cache_tag
_BUILT_IN = "built-in"


class Piece(NamedTuple):
    """A file, a function or a value."""

    label: str
    """What a message calls it."""
    checksum: str


def code_pieces(config: Config, given: Given) -> dict[str, Piece]:
    """By names that stay the same when the project moves, such as `reward.functions.0: reward.py`."""
    references = {f"reward.functions.{index}": own.name for index, own in enumerate(config.reward.functions)}
    references |= {f"rollout.tools.{index}": tool for index, tool in enumerate(config.rollout.tools)}
    references |= {"rollout.environment": config.rollout.environment or "", "rollout.agent": config.rollout.agent or ""}
    for name, settings in source_settings(config).items():
        entries = [*settings.get("tools", []), settings.get("environment", ""), settings.get("agent", "")]
        references |= {f"source {name}.{index}": entry for index, entry in enumerate(entries)}
    for entry in (*config.data.train, *config.data.val):
        references |= {f"task set {Path(file).stem}": file for file in map(file_of, paths_of(entry)) if file}
    references |= {"data.curriculum": config.data.curriculum or ""}
    if config.trainer.mode == "train_only":
        references = {}
    references |= {"algorithm.advantage": config.algorithm.advantage, "algorithm.loss": config.algorithm.loss}
    pieces = {
        f"{key}: {name}": Piece(str(file), _of_file(file))
        for key, reference in references.items()
        for name, file in _files_of(reference).items()
    }
    for index, reward in enumerate(given.rewards):
        function = reward[0] if isinstance(reward, tuple) else reward
        pieces[f"rewards.{index} in {_PYTHON}: {name_of(function)}"] = _of_function(function)
    environments = given.environment.values() if isinstance(given.environment, Mapping) else [given.environment]
    for index, thing in enumerate(filter(None, [*given.tools, *environments, given.agent])):
        pieces[f"episode code {index} in {_PYTHON}"] = _of_function(thing)
    # Under one name, so that it counts as an edit when a run goes on with another loop, or with the built-in one.
    pieces[f"loop in {_PYTHON}"] = _of_function(given.loop) if given.loop else Piece("the loop", _BUILT_IN)
    return pieces | _short_variables(config)


def has_custom_loop(checksums: Mapping[str, str]) -> bool:
    """Whether the run that recorded these checksums of its pieces has a loop of the user's."""
    return any(name.startswith("loop in ") and checksum != _BUILT_IN for name, checksum in checksums.items())


def _of_function(function: object) -> Piece:
    return Piece(f"the function `{name_of(function)}`", _checksum(repr(list(_definition(function, set())))))


def _short_variables(config: Config) -> dict[str, Piece]:
    """A reward's `kwargs` from the environment aren't stored. One too short to be a key, such as a weight, is known."""
    pieces = {}
    for index, stored in enumerate(stored_tree(config)["reward"]["functions"]):
        prefix = f"reward.functions.{index}.kwargs"
        values = dict(flatten(config.reward.functions[index].kwargs, f"{prefix}."))
        for key, written in flatten({prefix: stored["kwargs"]}):
            text = json.dumps(values.get(key))
            if isinstance(written, Unresolved) and len(text) < 10 and redacted(text) == text:
                pieces[f"{key}: environment"] = Piece(f"{written} in {key}", _checksum(text)[:4])
    return pieces


def _files_of(reference: str) -> dict[str, Path]:
    """The file that a setting names, and the user's files that it imports."""
    if re.search(r"\.ya?ml$", reference) and (listing := Path(reference)).is_file():
        classes = re.findall(rb"""class_name:\s*["']?([\w.]+)\.\w+""", listing.read_bytes())
        modules = [_files_of(f"{name.decode()}:") for name in classes]
        return {listing.name: listing} | {name: file for files in modules for name, file in files.items()}
    where = reference if reference.endswith(".py") else reference.rpartition(":")[0]
    if where.endswith(".py"):
        return _with_imports(Path(where), Path(where).parent, "") if Path(where).is_file() else {}
    for root in map(Path, sys.path) if where and not _OURS.match(where) else ():
        if file := _module_file(root, where.split(".")):
            # Beside an installed package are all the other libraries.
            installed = root.name in ("site-packages", "dist-packages")
            return _with_imports(file, root, where.partition(".")[0] if installed else "")
    return {}


def _with_imports(first: Path, root: Path, package: str) -> dict[str, Path]:
    """Follows imports to the modules below `root`; with a `package`, only to those in it."""
    found, waiting = dict[str, Path](), [first]
    while waiting:
        file = waiting.pop()
        if (name := file.relative_to(root).as_posix()) in found:
            continue
        found[name] = file
        for parts in _imports(file, file.relative_to(root).parts[:-1]):
            if parts and package in ("", parts[0]):
                waiting += filter(None, (_module_file(root, parts[: end + 1]) for end in range(len(parts))))
    return found


def _imports(file: Path, package: Sequence[str]) -> Iterator[list[str]]:
    for node in ast.walk(_parsed(file) or ast.Module([], [])):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from ([*start, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def _module_file(root: Path, parts: Sequence[str]) -> Path | None:
    files = root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")
    return next((file for file in files if file.is_file()), None)


def _parsed(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes()) if file.suffix == ".py" else None
    except (SyntaxError, ValueError):
        return None


def _of_file(file: Path) -> str:
    """Comments and layout don't count."""
    tree = _parsed(file)
    return _checksum(ast.unparse(tree) if tree else repr(file.read_bytes().splitlines()))


def _definition(thing: Any, seen: set[object]) -> Iterator[object]:
    """What a callable does, with the functions and constants of its module that it names. It may have no file."""
    if isinstance(thing, functools.partial):
        yield from _definition(thing.func, seen)
        yield [value for value in (*thing.args, *thing.keywords.values()) if isinstance(value, int | float)]
        return
    function = inspect.unwrap(getattr(thing, "__func__", thing))
    if not isinstance(function, FunctionType):
        for method in vars(function if isinstance(function, type) else type(function)).values():
            if isinstance(method, FunctionType):
                yield from _definition(method, seen)
        return
    if function in seen or _OURS.match(function.__module__ or ""):
        return
    seen.add(function)
    yield [value for value in function.__defaults__ or () if isinstance(value, int | float)]
    for code in _nested(function.__code__):
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        yield code.co_code, code.co_names, [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        for name in code.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, FunctionType) and value.__module__ == function.__module__:
                yield from _definition(value, seen)
            elif name.isupper() and isinstance(value, int | float):
                yield name, value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
