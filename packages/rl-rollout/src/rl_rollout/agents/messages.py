"""Messages in the form that chat templates expect."""

from typing import Any

from rl_rollout.agents.calls import from_json
from rl_rollout.environments.results import as_text
from rl_rollout.template import tool_call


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
