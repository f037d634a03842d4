"""Send the user's objects to a worker, which hasn't imported what the parent has."""

import copyreg
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rl_config.support.code import load_object


class Environments(Sequence[Any]):
    """Copies that are unpacked on first use, so that a function which ignores them can't fail for their sake."""

    def __init__(self, environments: Iterable[Any]) -> None:
        self._packed = [_pack(environment) for environment in environments]

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    @functools.cached_property
    def _unpacked(self) -> list[Any]:
        for packed in self._packed:
            if isinstance(packed, str):
                raise TypeError(f"An environment can't be sent to a worker process: {packed}")
        return [pickle.loads(packed) for packed in self._packed if isinstance(packed, bytes)]


def _pack(environment: Any) -> bytes | str:
    dump = functools.partial(dumps, home=sys.modules.get(type(environment).__module__), by_file=True)
    with suppress(Exception):
        return dump(environment)
    # Many hold a connection or a lock, while a reward reads only their plain attributes.
    state = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(Exception):
            dump(value)
            state[name] = value
    try:
        return dump(_Partly(type(environment), state))
    except Exception as error:
        return str(error)


class _Partly:
    def __init__(self, kind: type, state: dict[str, Any]) -> None:
        self._reduced = copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    script: ModuleType | None = None

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file names from code, and tracebacks need them.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if self.script and isinstance(value, type) and vars(self.script).get(name := value.__qualname__) is value:
            return load_object, (f"{self.script.__file__}:{name}", "The class")
        return super().reducer_override(value)


def dumps(value: Any, home: ModuleType | None, *, by_file: bool = False) -> bytes:
    """`home` defines the value. With `by_file`, a worker loads its classes by path, and needs no import path for it."""
    pickler = _Pickler(pickled := io.BytesIO())
    with ExitStack() as stack:
        if home and by_file and _is_script(home):
            pickler.script = home
        # cloudpickle refers to a module by name, which is no use if it was loaded from a path.
        elif home and not _findable(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
        pickler.dump(value)
    return pickled.getvalue()


def _is_script(module: ModuleType) -> bool:
    name = module.__name__
    own_file = Path(getattr(module, "__file__", None) or "").name == f"{name.rstrip('_')}.py"
    return own_file and name not in sys.stdlib_module_names


@functools.cache
def _findable(module: ModuleType) -> bool:
    return any(finder.find_spec(module.__name__.partition(".")[0], None) for finder in sys.meta_path)
