"""Messages in the form that chat templates expect."""

from typing import Any

from rl_rollout.agents.calls import from_json
from rl_rollout.template import tool_call

_MEDIA_BLOCKS = ("image", "image_url", "video", "audio", "input_audio")


def tidy(message: dict[str, Any]) -> dict[str, Any]:
    """A copy in the form that templates expect, from that of the OpenAI API or of a data file."""
    result = {key: value for key, value in message.items() if value}
    result["content"] = as_text(message.get("content"))
    if result["role"] == "developer":
        result["role"] = "system"
    if calls := result.pop("tool_calls", None):
        for index, call in enumerate(calls):
            name, given = call["function"]["name"], call["function"].get("arguments") or {}
            function = {"name": name, "arguments": from_json(given, given) if isinstance(given, str) else given}
            result.setdefault("tool_calls", []).append(tool_call(call.get("id") or f"p{index:08}", function))
    return result


def extended(message: dict[str, Any], text: str) -> dict[str, Any]:
    if has_pictures(message):
        return {**message, "content": [*message["content"], {"type": "text", "text": text}]}
    return {**message, "content": as_text(message.get("content")) + text}


def has_pictures(message: dict[str, Any]) -> bool:
    """Only a row's prompt can, since all other messages are tidied first."""
    content = message.get("content")
    return isinstance(content, list) and ({"type": "image"} in content or {"type": "video"} in content)


def as_text(content: Any) -> str:
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        if other := [part["type"] for part in content if part["type"] != "text"]:
            raise ValueError(f"Content of the type {other[0]} is not supported.")
        return "".join(part["text"] for part in content)
    if any(hasattr(part, "getexif") for part in (content if isinstance(content, list | tuple) else [content])):
        raise ValueError("Images from tools and environments are not supported.")
    return "" if content is None else str(content)


def observation_text(value: Any) -> str:
    """What a tool or an environment gave. Records that merely have a `type` are no blocks of content."""

    def is_block(part: dict[str, Any]) -> bool:
        return part.get("type") in _MEDIA_BLOCKS or (part.get("type") == "text" and isinstance(part.get("text"), str))

    records = isinstance(value, list) and any(isinstance(part, dict) and not is_block(part) for part in value)
    return str(value) if records else as_text(value)
