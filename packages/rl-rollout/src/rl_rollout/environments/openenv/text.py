"""Turns a model's reply into an OpenEnv action, and an observation into text."""

import json
from contextlib import suppress
from typing import Any

from rl_rollout.hosts.failure import Failure


class Actions:
    """The actions of one server, from their JSON schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {name: field for name, field in schema["properties"].items() if name != "metadata"}
        self._schema = {key: schema[key] for key in ("$defs", "required") if key in schema} | {"properties": fields}
        # A server of tools may also declare the base class of actions, which has no fields.
        self.are_tool_calls = not fields or {"tool_name", "arguments"} <= fields.keys()
        needed = schema.get("required") or list(fields)
        only = fields[needed[0]] if len(needed) == 1 and not self.are_tool_calls else {}
        is_free_text = only.get("type") == "string" and not {"enum", "const"} & only.keys()
        self._text_field = needed[0] if is_free_text else None

    def instruction(self, tools: list[dict[str, Any]] | None) -> str:
        """What the model must be told to write an action."""
        if tools is not None:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            return f'Reply with a JSON object {{"tool_name": ..., "arguments": {{...}}}}. The tools are:\n{listed}'
        if self._text_field:
            return ""
        return f"Reply with a JSON object of this schema: {json.dumps(self._schema, ensure_ascii=False)}"

    def read(self, reply: str) -> dict[str, Any]:
        """The whole reply if an action is one text, and else the reply's last JSON object."""
        if self._text_field:
            return {self._text_field: reply.strip()}
        action, start = None, reply.find("{")
        while start >= 0:
            end = start + 1
            with suppress(ValueError, RecursionError):
                action, end = json.JSONDecoder().raw_decode(reply, start)
            start = reply.find("{", end)
        if action is None:
            raise Failure("The reply holds no JSON object.")
        return {"type": "call_tool", **action} if self.are_tool_calls else dict(action)


def observation_text(observation: dict[str, Any]) -> str:
    """A lone text as it is, and several fields as JSON. `metadata` may hold the answer, so it is left out."""
    fields = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    if "tool_name" in fields and isinstance(result := fields.get("result"), dict) and "content" in result:
        return "\n".join(block["text"] for block in result["content"] if "text" in block)
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return json.dumps(fields, ensure_ascii=False) if fields else ""
