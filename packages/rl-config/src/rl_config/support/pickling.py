"""Sends the user's objects to another process, which hasn't imported what this one has."""

import copyreg
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rl_config.support.code import load_object


def dumps(value: Any, homes: Iterable[ModuleType | None] = (), *, by_file: bool = False) -> bytes:
    """Pickles closures and notebooks' classes too. `homes` are the modules that define the value.

    With `by_file`, the receiver loads their classes by path, and needs no import path for it.
    """
    pickler = _Pickler(pickled := io.BytesIO())
    with ExitStack() as stack:
        for home in filter(None, homes):
            if by_file and _is_script(home):
                pickler.scripts += (home,)
            # cloudpickle refers to a module by name, which is no use if it was loaded from a path.
            elif not is_importable(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(home)
                stack.callback(cloudpickle.unregister_pickle_by_value, home)
        pickler.dump(value)
    return pickled.getvalue()


def unwrap_partial(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def home_of(thing: Any) -> ModuleType | None:
    """The module that defines a function, a class, or an object's class."""
    return sys.modules.get(getattr(unwrap_partial(thing), "__module__", None) or type(thing).__module__)


@functools.cache
def is_importable(module: ModuleType) -> bool:
    """Whether another process with the same import path would find it by its name."""
    package = module.__name__.partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


class PackedCopy:
    """A pickled copy of the user's object. A process that only passes it on never imports the object's module.

    Reading an attribute unpacks it, and so does unpickling it.
    """

    def __init__(self, data: bytes | str) -> None:
        self.packed = data
        """The pickle, or why there is none."""

    @functools.cached_property
    def unpacked(self) -> Any:
        return unpack(self.packed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "unpacked":
            raise AttributeError(name)
        return getattr(self.unpacked, name)

    def __reduce__(self) -> Any:
        return unpack, (self.packed,)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data.")
        return super().find_class(module, name)


def plain_or_packed(packed: bytes | str) -> Any:
    """The object itself if it needs only the standard library, and else a `PackedCopy`."""
    if isinstance(packed, bytes):
        with suppress(pickle.UnpicklingError):
            return _PlainUnpickler(io.BytesIO(packed)).load()
    return PackedCopy(packed)


def pack(thing: Any, parts: Iterable[Any] = ()) -> bytes | str:
    """The pickle of an object, without the attributes that can't be pickled; or why there is none.

    `parts` are objects in it whose classes may be the user's too.
    """
    if isinstance(thing, PackedCopy):
        return thing.packed
    homes = {sys.modules.get(type(part).__module__) for part in (thing, *parts)}
    dump = functools.partial(dumps, homes=homes, by_file=True)
    with suppress(Exception):
        return dump(thing)
    # Many environments hold a connection or a lock, while a reward reads only their plain attributes.
    state = {}
    for name, value in getattr(thing, "__dict__", {}).items():
        with suppress(Exception):
            dump(value)
            state[name] = value
    try:
        return dump(_Partly(type(thing), state))
    except Exception as error:
        return f"A {type(thing).__name__} can't be sent to a worker process: {error}"


def unpack(packed: bytes | str) -> Any:
    if isinstance(packed, str):
        raise TypeError(packed)
    return pickle.loads(packed)


class _Partly:
    def __init__(self, kind: type, state: dict[str, Any]) -> None:
        self._reduced = copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    scripts: tuple[ModuleType, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file names from code, and tracebacks need them.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type):
            name = value.__qualname__
            for script in self.scripts:
                if vars(script).get(name) is value:
                    return load_object, (f"{script.__file__}:{name}", "The class")
        return super().reducer_override(value)


def _is_script(module: ModuleType) -> bool:
    name = module.__name__
    has_its_file = Path(getattr(module, "__file__", None) or "").name == f"{name.rstrip('_')}.py"
    return has_its_file and name not in sys.stdlib_module_names
