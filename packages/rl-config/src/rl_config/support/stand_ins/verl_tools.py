"""What tool files import from `verl.tools`."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

__all__ = [
    "FUNCTION_TOOL_REGISTRY",
    "BaseTool",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionPropertySchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionToolSchema",
    "ToolResponse",
    "function_tool",
]

FUNCTION_TOOL_REGISTRY: dict[Any, Any] = {}


class _Schema(dict[str, Any]):
    """A part of a schema, with the attributes and the two methods of a pydantic model that tools use."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _Schema(self[name]) if isinstance(self[name], dict) else self[name]

    @classmethod
    def model_validate(cls, value: dict[str, Any]) -> Self:
        return cls(value)

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return {k: _Schema(v).model_dump() if isinstance(v, dict) else v for k, v in self.items() if v is not None}


OpenAIFunctionToolSchema = OpenAIFunctionSchema = _Schema
OpenAIFunctionParametersSchema = OpenAIFunctionPropertySchema = _Schema


@dataclass
class ToolResponse:
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("A tool needs a tool_schema in its config, or its own get_openai_tool_schema.")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} must define execute.")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """There is nothing to release by default."""


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Marks a function, as `@function_tool` or `@function_tool("name")`."""

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        chosen = name if isinstance(name, str) else function.__name__
        FUNCTION_TOOL_REGISTRY[function] = SimpleNamespace(name=chosen, fn=function, tool_schema=_Schema(schema or {}))
        return function

    return mark(name) if callable(name) else mark
