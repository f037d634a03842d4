"""Where a reward function comes from: described in the parent, loaded in each worker."""

import functools
import importlib
import importlib.util
import io
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rl_config import ConfigError
from rl_reward.graders import prepare_grader
from rl_reward.tracebacks import own_frames


@dataclass(frozen=True)
class Source:
    """A built-in's name or `where:function`; or a pickled callable, with its name as the label."""

    label: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    pickled: bytes | None = None

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Source":
        if not callable(function):
            raise ConfigError(
                f"Reward {function!r} is not callable. A built-in or a file is named in reward.functions."
            )
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        try:
            return cls(label, pickled=_pickle(function, sys.modules.get(getattr(inner, "__module__", ""))))
        except Exception as error:
            raise ConfigError(f"Reward `{label}` can't be sent to a worker process: {error}.") from None

    def load(self) -> Callable[..., Any]:
        try:
            function = self._resolve()
        except ConfigError:
            raise
        except BaseException as error:
            raise ConfigError(f"Reward `{self.label}` failed to import: {_summary(error)}") from None
        if not callable(function):
            raise ConfigError(f"Reward `{self.label}` is not callable: its type is {type(function).__name__}.")
        return function  # type: ignore[no-any-return]

    def _resolve(self) -> Any:
        if self.pickled is not None:
            return pickle.loads(self.pickled)
        where, colon, attribute = self.label.rpartition(":")
        if not colon and self.label.endswith(".py"):
            raise ConfigError(f"Reward `{self.label}` names a file but no function: write `file.py:function`.")
        if not colon:
            return prepare_grader(self.label, self.kwargs)
        is_file = where.endswith(".py")
        if is_file and not Path(where).is_file():
            raise ConfigError(f"Reward `{self.label}`: the file {where} doesn't exist.")
        module = _import_file(Path(where).absolute()) if is_file else importlib.import_module(where)
        try:
            return functools.reduce(getattr, attribute.split("."), module)
        except AttributeError:
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise ConfigError(
                f"Reward `{self.label}`: {where} has no `{attribute}`. It defines: {', '.join(own) or 'nothing'}."
            ) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file names from code, and tracebacks need them.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickle(function: Callable[..., Any], home: ModuleType | None) -> bytes:
    with ExitStack() as stack:
        # cloudpickle refers to a module by name, which is no use if it was loaded from a path.
        if home and not _findable(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
        _Pickler(pickled := io.BytesIO()).dump(function)
    return pickled.getvalue()


def _findable(module: ModuleType) -> bool:
    return any(finder.find_spec(module.__name__.partition(".")[0], None) for finder in sys.meta_path)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    # A file called `math.py`, or a second `rewards.py`, must not replace the module that has that name.
    while name in sys.modules:
        name += "_"
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _summary(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    frames = own_frames(traceback.extract_tb(error.__traceback__))
    # The first frame is the line of the user's file; the last may be deep in a library.
    places = dict.fromkeys(f"{frame.filename}, line {frame.lineno}: " for frame in frames[:1] + frames[-1:])
    return f"{''.join(places)}{type(error).__name__}: {error}"
