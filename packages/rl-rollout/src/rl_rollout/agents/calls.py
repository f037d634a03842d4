"""Finds tool calls in a model's text. Each format gives the text that is left, and the calls as they were written."""

import json
import re
from collections.abc import Callable
from typing import Any

Format = Callable[[str], tuple[str, list[Any]]]

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# A model that repeats "[" can write JSON that parses, but is too deep to be copied, rendered or sent to a reward.
_MAX_DEPTH = 64


def hermes(text: str) -> tuple[str, list[Any]]:
    return _TAGGED.sub("", text), [from_json(body) for body in _TAGGED.findall(text)]


def qwen_xml(text: str) -> tuple[str, list[Any]]:
    def call(body: str) -> Any:
        name = re.search(r"<function=([^>\n]+)>.*</function>", body, re.DOTALL)
        arguments = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        return name and {"name": name[1], "arguments": dict(arguments)}

    return _TAGGED.sub("", text), [call(body) for body in _TAGGED.findall(text)]


def llama(text: str) -> tuple[str, list[Any]]:
    found = re.match(r'\s*(?:<\|python_tag\|>)?\s*(\{(?=.*"name")(?=.*"parameters").*)', text, re.DOTALL)
    return ("", [from_json(found[1])]) if found else (text, [])


def mistral(text: str) -> tuple[str, list[Any]]:
    left, *bodies = text.split("[TOOL_CALLS]")
    calls: list[Any] = []
    for body in bodies:
        name, newer, arguments = body.partition("[ARGS]")
        found = {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments} if newer else from_json(body)
        calls += found if isinstance(found, list) else [found]
    return left, calls


FORMATS: list[Format] = [hermes, qwen_xml, llama, mistral]


def from_json(text: str, otherwise: Any = None) -> Any:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return otherwise
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not (level := [inner for one in nested for inner in one]):
            return value
    return otherwise


def understood(call: Any, schemas: list[dict[str, Any]]) -> dict[str, Any] | None:
    """`name` and `arguments`, or None for a broken call. Text becomes the type that the tool's schema asks for."""
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        return None
    given = call.get("arguments", call.get("parameters")) or {}
    if not isinstance(arguments := from_json(given) if isinstance(given, str) else given, dict):
        return None
    schema: Any = next((one["function"] for one in schemas if one["function"]["name"] == name), {})
    for key, wanted in ((schema.get("parameters") or {}).get("properties") or {}).items():
        kind = wanted.get("type", "string") if isinstance(wanted, dict) else "string"
        if isinstance(value := arguments.get(key), str) and "string" not in kind:
            arguments[key] = from_json(value.lower() if kind == "boolean" else value, value)
    return {"name": name, "arguments": arguments}
