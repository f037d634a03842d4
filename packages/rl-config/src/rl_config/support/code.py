"""Loads the user's code that a setting names as `file.py:name` or `package.module:name`."""

import ast
import functools
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_config.errors import ConfigError
from rl_config.support.stand_ins import standing_in


def load_object(reference: str, what: str) -> Any:
    """`what` begins each message, as in "Reward" or "rollout.agent"."""
    where, colon, attribute = reference.rpartition(":")
    if not colon:
        raise ConfigError(f"{what} `{reference}` names no function: write `file.py:function`.")
    module = load_module(where, f"{what} `{reference}`")
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ConfigError(
            f"{what} `{reference}`: {where} has no `{attribute}`. It defines: {', '.join(defined) or 'nothing'}."
        ) from None
    if not callable(found):
        raise ConfigError(f"{what} `{reference}` is not callable: its type is {type(found).__name__}.")
    return found


def load_module(where: str, what: str) -> ModuleType:
    if where.endswith(".py") and not Path(where).is_file():
        raise ConfigError(f"{what}: the file {where} doesn't exist.")
    try:
        with standing_in():
            return _import_file(Path(where).absolute()) if where.endswith(".py") else importlib.import_module(where)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{what} failed to import: {summary(error)}") from None


def summary(error: BaseException) -> str:
    """An error in the user's code and its place, on one line."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    machinery = (__file__, "<frozen ", importlib.__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(machinery)]
    # The first frame is the line of the user's file; the last may be deep in a library.
    places = dict.fromkeys(f"{frame.filename}, line {frame.lineno}: " for frame in frames[:1] + frames[-1:])
    return f"{''.join(places)}{type(error).__name__}: {error}"


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    sys.path.insert(0, str(path.parent))
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    if not (level := max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)):
        return _execute(name, path)
    # A relative import needs the packages around the file.
    root = path.parents[min(level, len(path.parents)) - 1]
    while root.parent.name and (root.parent / "__init__.py").is_file():
        root = root.parent
    inner = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
    return importlib.import_module(".".join([_import_package(root).__name__, *inner]))


@functools.cache
def _import_package(folder: Path) -> ModuleType:
    sys.path.append(str(folder.parent))
    if str(folder) in getattr(sys.modules.get(folder.name), "__path__", ()):
        return sys.modules[folder.name]
    return _execute(folder.name.replace(".", "_"), folder / "__init__.py")


def _execute(name: str, path: Path) -> ModuleType:
    # A file called `math.py`, or a second `rewards.py`, must not replace the module that has that name.
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # A folder is a package without an `__init__.py` too.
        if path.is_file():
            spec.loader.exec_module(module)
    except BaseException:
        # Or the next try, once the file is mended, would be given the half that had run.
        del sys.modules[name]
        raise
    return module
