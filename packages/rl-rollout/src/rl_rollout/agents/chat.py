"""Between messages and ids, in the way of the model's chat template."""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError
from rl_controller.models.opening import opened, opening_ids
from rl_rollout.agent import AgentLoop, Messages
from rl_rollout.agents.calls import FORMATS, Format, from_json, hermes, understood
from rl_rollout.base import Generation

Schemas = list[dict[str, Any]]

INSTRUCTION = (
    'You have these tools:\n{}\nTo call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)
BROKEN = "broken_call"
"""The name of a call that can't be read."""

_MARK, _NEXT = "7_304_918_256", "qzprobezq"
_MEDIA_BLOCKS = ("image", "image_url", "video", "audio", "input_audio")
_USER = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_PROBE = [{"type": "function", "function": {"name": _NEXT, "description": "Probe.", "parameters": _PARAMETERS}}]


class ChatLoop(AgentLoop):
    """The base of the loops with several turns. What the template does is found out by rendering small chats."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], key: str) -> None:
        super().__init__(tokenizer)
        if not tokenizer.chat_template:
            raise ConfigError(f"{key} needs a chat template, and the tokenizer of model.path has none.")
        self._key, self._stops = key, _any_of(self.decode([stop], special=True) for stop in stop_ids)
        self._special = _any_of(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._shows_schemas = _NEXT in self._probe([_USER], _PROBE)
        self._shows_calls = self._shows_schemas and _MARK in self._probe([_USER, _marked([_NEXT])], _PROBE, False)
        self._has_system = _MARK in self._probe([{"role": "system", "content": _MARK}, _USER], [])
        self._opening = opening_ids(tokenizer)

    @functools.cached_property
    def format(self) -> Format:
        """How the model writes a call."""
        prompt = self._probe([_USER], _PROBE)
        if getattr(self.tokenizer, "response_template", None):
            return functools.partial(self._by_response_template, prompt)
        if not self._shows_schemas or (not self._shows_calls and "<tool_call>" in prompt):
            return hermes
        whole = self._probe([_USER, _marked([_NEXT])], _PROBE, False)
        turn = self._stops.split(whole[len(os.path.commonprefix([prompt, whole])) :])[0]  # noqa: RUF071
        for candidate in FORMATS:
            if [understood(call, []) for call in candidate(turn)[1]] == [{"name": _NEXT, "arguments": {"x": _MARK}}]:
                return candidate
        raise ConfigError(
            f"{self._key}: the chat template of {self.tokenizer.name_or_path} writes tool calls in none of the known "
            "formats (Hermes, Qwen XML, Llama 3, Mistral). Give its tokenizer a response_template."
        )

    def chat_text(self, messages: Messages, schemas: Schemas) -> str:
        messages = [message if _has_pictures(message) else tidy(message) for message in messages]
        if schemas and not self._shows_schemas:
            listed = ({k: v for k, v in schema["function"].items() if k != "return"} for schema in schemas)
            text = INSTRUCTION.format("\n".join(json.dumps(one, ensure_ascii=False) for one in listed))
            if messages[0]["role"] == "system" or not self._has_system:
                messages[0] = extended(messages[0], f"\n\n{text}")
            else:
                messages.insert(0, {"role": "system", "content": text})
        return self._apply(self._folded(messages), schemas)

    def prompt_ids(self, messages: Messages, schemas: Schemas) -> list[int]:
        return opened(self._encode(self.chat_text(messages, schemas)), self._opening)

    def observation_ids(self, reply: dict[str, Any], stopped: bool, new: Messages, schemas: Schemas) -> list[int]:
        """What comes between the sampled `reply` and the next turn, to show the `new` messages.

        It is cut from a small chat of its own, so it doesn't matter how the template rewrites earlier turns.
        """
        calls = reply.get("tool_calls") if self._shows_calls else None
        turn = {"role": "assistant", "content": _MARK}
        if calls:
            turn = _marked([call["function"]["name"] for call in calls], [call["id"] for call in calls])
        new = self._folded([tidy(message) for message in new])
        text, blank = (
            self._apply([_USER, turn, *after], schemas).partition(_MARK)[2]
            for after in (new, [{**new[0], "content": _NEXT}, *new[1:]])
        )
        if not text:
            raise ConfigError(f"{self._key}: the chat template of model.path leaves out the model's earlier turns.")
        gap = blank.partition(_NEXT)[0]
        stop = self._stops.search(gap)
        end = stop or self._special.search(gap)
        # With the token that ends the turn in front, no tokenizer takes the text for the start of a sequence.
        return self._encode(text[end.start() if end else 0 :])[bool(stop and stopped) :]

    def reply(self, generation: Generation, schemas: Schemas, turn: int) -> dict[str, Any]:
        """The message that the model wrote."""
        ids = generation.ids[:-1] if generation.finish_reason == "stop" else generation.ids
        if schemas:
            text = self.decode(ids, special=True)
            # A call that the model only thinks about isn't made. A response template knows that itself.
            thought = "".join(text.rpartition("</think>")[:2]) if self.format in FORMATS else ""
            left, written = self.format(text[len(thought) :])
            calls = [
                _call(f"c{turn:04}{index:04}", understood(call, schemas) or {"name": BROKEN, "arguments": {}})
                for index, call in enumerate(written)
            ]
            if calls:
                content = self._special.sub("", thought + left).strip()
                return {"role": "assistant", "content": content, "tool_calls": calls}
        return {"role": "assistant", "content": self.decode(ids)}

    def _by_response_template(self, prompt: str, text: str) -> tuple[str, list[Any]]:
        try:
            message: Any = self.tokenizer.parse_response(text, prefix=prompt)
        except (ValueError, TypeError, KeyError):
            return "", [None]
        return message.get("content") or "", [call.get("function", call) for call in message.get("tool_calls") or []]

    def _folded(self, messages: Messages) -> Messages:
        """Writes into the content the calls and results that the template would leave out."""
        folded: Messages = []
        for index, message in enumerate(messages):
            if not self._shows_calls and "tool_calls" in message:
                calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
                parts = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
                message = {"role": message["role"], "content": "\n".join(filter(None, parts))}
            elif not self._shows_schemas and message["role"] == "tool":
                earlier = folded.pop()["content"] + "\n" if index and messages[index - 1]["role"] == "tool" else ""
                message = {"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"}
            folded.append(message)
        return folded

    def _apply(self, messages: Messages, schemas: Schemas, prompt: bool = True) -> str:
        tools: Any = schemas or None
        return str(self.tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt))

    def _probe(self, messages: Messages, schemas: Schemas, prompt: bool = True) -> str:
        try:
            return self._apply(messages, schemas, prompt)
        except Exception:  # A template is a program, and refuses what it can't show by raising anything.
            return ""

    def _encode(self, text: str) -> list[int]:
        # A call's JSON can spell half of a surrogate pair, and a tool can return it. No tokenizer takes that.
        text = text.encode(errors="replace").decode()
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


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
            result.setdefault("tool_calls", []).append(_call(call.get("id") or f"p{index:08}", function))
    return result


def extended(message: dict[str, Any], text: str) -> dict[str, Any]:
    if _has_pictures(message):
        return {**message, "content": [*message["content"], {"type": "text", "text": text}]}
    return {**message, "content": as_text(message.get("content")) + text}


def _has_pictures(message: dict[str, Any]) -> bool:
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


def _call(identifier: str, function: dict[str, Any]) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": function}


def _marked(names: list[str], ids: Iterable[str] = ("c00000000",)) -> dict[str, Any]:
    """A turn with these calls, whose last argument is the mark. Mistral's template wants ids of nine characters."""
    calls = [_call(i, {"name": name, "arguments": {}}) for i, name in zip(ids, names, strict=True)]
    calls[-1]["function"]["arguments"] = {"x": _MARK}
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
