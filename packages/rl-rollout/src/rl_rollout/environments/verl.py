"""Tools that were written for verl. The classes are verl's own if it is installed, and our stand-ins if not."""

import copy
import json
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rl_config import ConfigError
from rl_config.storage import read_file
from rl_config.support.code import load_module, load_object, summary
from rl_rollout.environments.schemas import Description, WrittenSchema, describe
from rl_rollout.environments.tools import Scene, Tool, by_keywords


def config_tools(path: Path, what: str) -> list[Tool]:
    entries = read_file(path).get("tools")
    if not isinstance(entries, list) or not all(
        isinstance(e, dict) and "." in str(e.get("class_name")) for e in entries
    ):
        raise ConfigError(f"{what}: {path} must hold `tools`, a list of entries with `class_name: module.Class`.")
    sys.path += [folder for folder in (str(path.absolute().parent), str(Path.cwd())) if folder not in sys.path]
    tools = []
    for entry in entries:
        config = entry.get("config") or {}
        if config.get("type", "native") != "native":
            raise ConfigError(f"{what}: {path} has a tool of `type: {config['type']}`. Only `native` is supported.")
        found = load_object(":".join(entry["class_name"].rsplit(".", 1)), what)
        tools.append(class_tool(found, config, entry.get("tool_schema"), what))
    return tools


def class_tool(cls: Any, config: dict[str, Any], schema: dict[str, Any] | None, what: str) -> Tool:
    schemas = load_module("verl.tools.schemas", what)
    try:
        tool = cls(config=config, tool_schema=schema and schemas.OpenAIFunctionToolSchema.model_validate(schema))
        name, schema = tool.name, _dumped(tool.tool_schema)
    except Exception as error:
        raise ConfigError(f"{what}: {cls.__name__} can't be built. {summary(error)}") from None

    async def call(arguments: dict[str, Any], scene: Scene) -> Any:
        settings = copy.deepcopy(_extra(scene.row).get("tools_kwargs") or {})
        data = SimpleNamespace(request_id=uuid.uuid4().hex, tools_kwargs=settings, extra_fields={})
        data = scene.notes.setdefault("agent_data", data)
        data.messages = list(scene.messages)
        instance, _ = await tool.create(create_kwargs=(settings.get(name) or {}).get("create_kwargs") or {})
        try:
            return await tool.execute(instance, arguments, agent_data=data)
        finally:
            await tool.release(instance)

    return Tool(WrittenSchema(schema), call, _read)


def function_tools(functions: list[Callable[..., Any]], what: str) -> list[Tool]:
    """Those that `@function_tool` has marked."""
    registry = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {})
    tools = []
    for entry in (entry for entry in registry.values() if entry.fn in functions):
        description: Description
        if entry.tool_schema:
            schema = _dumped(entry.tool_schema)
            schema["function"]["name"] = entry.name
            description = WrittenSchema(schema)
        else:
            description = replace(describe(entry.fn, what), name=entry.name)
        tools.append(Tool(description, by_keywords(entry.fn), _read))
    return tools


def selection(row: Mapping[str, Any]) -> list[str] | None:
    """The names of the tools that this row offers, if it says so."""
    return [] if row.get("agent_name") == "single_turn_agent" else _extra(row).get("tool_selection")


def _extra(row: Mapping[str, Any]) -> Mapping[str, Any]:
    extra = row.get("extra_info")
    return extra if isinstance(extra, Mapping) else {}


def _dumped(schema: Any) -> dict[str, Any]:
    return dict(schema.model_dump(exclude_unset=True, exclude_none=True))


def _read(result: Any, scene: Scene) -> str:
    response, reward, *_ = (*result, None, None) if isinstance(result, tuple) else (result, None)
    if reward is not None:
        scene.rewards.append(float(reward))
    if isinstance(response, dict):
        return json.dumps(response, ensure_ascii=False)
    if getattr(response, "image", None) or getattr(response, "video", None):
        raise ValueError("Images and videos from tools are not supported.")
    text = getattr(response, "text", response)
    return "" if text is None else str(text)
