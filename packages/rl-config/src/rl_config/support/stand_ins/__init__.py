"""The few names that users' files import from verl and slime, for when those packages aren't installed."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = {
    "verl": None,
    "verl.tools": "verl_tools",
    "verl.tools.base_tool": "verl_tools",
    "verl.tools.function_tool": "verl_tools",
    "verl.tools.schemas": "verl_tools",
    "slime": None,
    "slime.utils": None,
    "slime.utils.types": "slime_types",
}


class _Finder:
    def __init__(self, more: Mapping[str, Mapping[str, Any]]) -> None:
        self._more = more

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = name in _MODULES or name in self._more
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._more.get(module.__name__, {}))
        if source := _MODULES.get(module.__name__):
            ours = importlib.import_module(f"{__name__}.{source}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})


@contextlib.contextmanager
def standing_in(more: Mapping[str, Mapping[str, Any]] | None = None) -> Iterator[None]:
    """Inside, those imports succeed, as do those of `more` modules with their contents. An installed package wins."""
    sys.meta_path.append(finder := _Finder(more or {}))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
