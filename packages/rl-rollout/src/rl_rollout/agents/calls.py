"""How each family of models writes a tool call, as a field of a response template, which transformers parses."""

import json
from dataclasses import dataclass
from typing import Any

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing import parse_response

from rl_rollout.template import Schemas, any_of

# A model that repeats "[" can write JSON that parses, but is too deep to be copied, rendered or sent to a reward.
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Format:
    name: str
    field: dict[str, Any]
    """The `tool_calls` of a response template. Its opening takes a broken call too, so that the model is told."""
    ends: tuple[str, ...] = ()
    """Tokens that end a turn with calls, in place of the usual one."""
    result_opener: str | None = None
    """A token that does so by beginning the first result."""

    def without_calls(self, text: str) -> tuple[str, bool]:
        """The text that is left, and whether there was a call, readable or not."""
        places = {key: value for key, value in self.field.items() if key.startswith(("open", "close"))}
        fields = {"calls": places | {"transform": "call"}, "left": {"content_args": {"strip": False}, "repeats": True}}
        message = _parse(text, fields, [])
        return "".join(message.get("left", [])), "calls" in message

    def before_calls(self, text: str) -> str:
        """The start of an unfinished text, up to where a call begins or may be about to."""
        literals = self.field.get("open", [])
        if isinstance(literals, str):
            literals = [literals]
        found = regex.search(self.field.get("open_pattern") or any_of(literals).pattern, text, regex.S, partial=True)
        return text[: found.start()] if found else text

    def calls(self, text: str, schemas: Schemas) -> list[dict[str, Any]] | None:
        """The `name`, `arguments` and `id` of each call; or None if one can't be read."""
        try:
            found = _parse(text, {"calls": self.field | {"optional": True}}, schemas).get("calls", [])
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        regions = found if isinstance(found, list) else [found]
        written = [call for region in regions for call in (region if isinstance(region, list) else [region])]
        calls = [call for one in written if (call := _understood(one, schemas))]
        return calls if calls and len(calls) == len(written) else None


def _parse(text: str, fields: dict[str, Any], schemas: Schemas) -> dict[str, Any]:
    tools: Any = schemas
    return parse_response(text, {"start_anchor": "\0", "fields": fields}, prefix="", tools=tools)


def _field(opening: str, closing: str | None, content: str, function: Any = None, **more: Any) -> dict[str, Any]:
    transform = {"function": function or {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": opening, "content": content, "repeats": True, "transform": transform}
    return field | ({"close_pattern": closing} if closing else {}) | more


_NAME = r"(?P<name>[\w.-]*)"
_EACH = {"name": "{name}", "arguments": "{arguments}"}
_NEXT_CALL = r"(?=\[TOOL_CALLS\])"
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_PAIR = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"

# What strict JSON refuses comes as text, which gets a second reading that allows line ends in strings.
HERMES = Format(
    "Hermes", _field("<tool_call>", "</tool_call>", "json", "{content}", content_args={"allow_non_json": True})
)
LFM2 = Format(
    "LFM2", _field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list", _EACH, transform_each=True)
)
FORMATS = [
    HERMES,
    Format(
        "Qwen XML",
        _field(
            rf"<(?:seed:)?tool_call>(?:\s*<function={_NAME}>)?",
            "</(?:seed:)?tool_call>",
            "xml-inline",
            content_args={"tag_pattern": _PARAMETER},
        ),
    ),
    Format(
        "GLM",
        _field(
            rf"<tool_call>(?:\s*{_NAME}\s*(?=<arg_key>|</tool_call>))?",
            "</tool_call>",
            "xml-inline",
            content_args={"tag_pattern": _PAIR},
        ),
        result_opener="<|observation|>",
    ),
    Format(
        "Llama 3",
        _field(
            r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{(?=.*"name")(?=.*"parameters"))',
            None,
            "json",
            {"name": "{content.name}", "arguments": "{content.parameters}"},
        ),
        ends=("<|eom_id|>",),
    ),
    Format(
        "Mistral",
        # The empty group stands in for an id that a call lacks.
        _field(r"\[TOOL_CALLS\](?P<id>)", _NEXT_CALL, "json", _EACH | {"id": "{id}"}, transform_each=True),
    ),
    Format(
        "Mistral",
        _field(
            rf"\[TOOL_CALLS\]\s*{_NAME}\s*(?:\[CALL_ID\])?(?P<id>[\w-]*)(?:\[ARGS\])?",
            _NEXT_CALL,
            "json",
            {"name": "{name}", "arguments": "{content}", "id": "{id}"},
        ),
    ),
    Format(
        "gpt-oss",
        _field(
            rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>",
            r"<\|call\|>|<\|end\|>",
            "json",
            repeats=False,
        ),
        ends=("<|call|>",),
    ),
    Format(
        "Gemma 4",
        _field(
            rf"<\|tool_call>(?:call:{_NAME})?",
            r"<tool_call\|>",
            "json",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        result_opener="<|tool_response>",
    ),
    LFM2,
]


def own_formats(response_template: dict[str, Any] | None) -> list[Format]:
    """The ways to read a tokenizer's own response template, the better one first.

    If its values are bare text that it reads as JSON, `12345` would become a number even for a `str` argument. Left as
    text, they get their types from the tool's schema.
    """
    field = (response_template or {}).get("fields", {}).get("tool_calls")
    if not field or not field.keys() & {"open", "open_pattern"}:
        return []
    settings = {key: value for key, value in field.get("content_args", {}).items() if key != "value_parser"}
    return [Format("its own", field | {"content_args": settings}), Format("its own", field)]


def from_json(text: str, otherwise: Any = None) -> Any:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return otherwise
    return value if _is_shallow(value) else otherwise


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not (level := [inner for one in nested for inner in one]):
            return True
    return False


def _understood(call: Any, schemas: Schemas) -> dict[str, Any] | None:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, str):
        function = from_json(function)
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        return None
    given = function.get("arguments", function.get("parameters")) or {}
    arguments = from_json(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict) or not _is_shallow(arguments):
        return None
    schema: Any = next((one["function"] for one in schemas if one["function"]["name"] == name), {})
    for key, wanted in ((schema.get("parameters") or {}).get("properties") or {}).items():
        if isinstance(wanted, dict) and wanted.get("type") == "string" and isinstance(arguments.get(key), int | float):
            arguments[key] = json.dumps(arguments[key])
    return {"name": name, "arguments": arguments, "id": function.get("id") or call.get("id")}
