"""Describes a tool to the model.

transformers writes the schema of a function, and imports torch for that. So a host only reads the function's hints
and docstring, and the run makes the schema from those.
"""

import collections.abc
import enum
import functools
import inspect
import io
import pickle
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_config import ConfigError
from rl_config.support.pickling import unwrap_partial

_UNDESCRIBED = "-"


@dataclass(frozen=True)
class WrittenSchema:
    """A schema in the form of the OpenAI API, which came with its tool."""

    written: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.written["function"]["name"])

    def schema(self) -> dict[str, Any]:
        return self.written


@dataclass(frozen=True)
class FunctionDescription:
    name: str
    """What the model calls it."""
    function_name: str
    docstring: str
    parameters: dict[str, bool]
    """Their names, and whether each is required."""
    hints: bytes
    what: str
    """The setting that gave it, for messages."""

    def schema(self) -> dict[str, Any]:
        """Unlike transformers, it needs no description of each argument."""
        from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

        try:
            summary, described, returns = parse_google_format_docstring(self.docstring)
            lines = [f"    {name}: {(described or {}).get(name) or _UNDESCRIBED}\n" for name in self.parameters]
            if returns:
                lines.append(f"Returns:\n {returns}")
            docstring = f"{summary or self.function_name}\n\nArgs:\n{''.join(lines)}"
            schema: dict[str, Any] = get_json_schema(self._stand_in(docstring))
        except Exception as error:
            raise _refusal(self.what, self.name, error) from None
        for argument in schema["function"]["parameters"]["properties"].values():
            if argument["description"] == _UNDESCRIBED:
                del argument["description"]
        return schema

    def _stand_in(self, docstring: str) -> Callable[..., Any]:
        def function() -> None: ...

        hints, empty = pickle.loads(self.hints), inspect.Parameter.empty
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=empty if required else None,
                annotation=hints.get(name, empty),
            )
            for name, required in self.parameters.items()
        ]
        function.__name__, function.__doc__, function.__annotations__ = self.name, docstring, hints
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function


type Description = WrittenSchema | FunctionDescription


def describe(function: Callable[..., Any], what: str) -> FunctionDescription:
    """Also takes an object with `__call__`, and a `partial`, whose bound arguments the model doesn't see."""
    inner = unwrap_partial(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if name == "<lambda>":
        raise _refusal(what, name, "It needs a name and type hints, so write it with `def`.")
    source = inner if hasattr(inner, "__name__") else inner.__call__
    bound = function.keywords if isinstance(function, functools.partial) else {}
    try:
        parameters = {
            parameter.name: parameter.default is parameter.empty
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in bound
        }
        hints = {key: hint for key, hint in _hints(source).items() if key in parameters or key == "return"}
        _HintPickler(pickled := io.BytesIO()).dump(hints)
    except Exception as error:
        raise _refusal(what, name, error) from None
    docstring = inspect.getdoc(inner) if source is inner else source.__doc__ or inspect.getdoc(inner)
    return FunctionDescription(name, name, inspect.cleandoc(docstring or ""), parameters, pickled.getvalue(), what)


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except NameError:
        # A function that was pickled has lost the imports which only its quoted hints use.
        names = {"typing": typing} | vars(collections.abc) | vars(typing)
        return typing.get_type_hints(function, localns=names)


class _HintPickler(pickle.Pickler):
    """Replaces the user's classes, so that reading the hints imports none of the user's modules."""

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type | typing.TypeVar | typing.NewType | typing.TypeAliasType)
        if not is_named or value.__module__.partition(".")[0] in sys.stdlib_module_names:
            return NotImplemented
        if isinstance(value, enum.EnumType):
            members: list[enum.Enum] = list(value)
            return enum.Enum, (value.__name__, {member.name: member.value for member in members})
        return type, (value.__name__, (), {})


def _refusal(what: str, name: str, cause: object) -> ConfigError:
    return ConfigError(f"{what}: `{name}` can't be described to the model as a tool. {cause}")
