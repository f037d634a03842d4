"""An agent's request for a chat completion, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_config import ConfigError
from rl_rollout.agents.messages import tidy
from rl_rollout.agents.server import Json
from rl_rollout.reading import Turn
from rl_rollout.template import ChatTemplate, Messages, Schemas, any_of, checked_arguments

_HONOURED = {"messages", "tools", "stream", "stream_options", "max_tokens", "max_completion_tokens", "stop"}
_HONOURED |= {"parallel_tool_calls", "reasoning_effort"}
_HONOURED |= {"chat_template_kwargs", "continue_final_message", "separate_reasoning"}
# These are about bookkeeping, billing or speed, and never change a reply.
_WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_THE_RUNS = {"temperature", "top_p", "top_k", "min_p", "seed"}
_THE_RUNS |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
_ONLY: dict[str, list[Any]] = {"n": [1], "tool_choice": ["auto", "none"], "response_format": [{"type": "text"}]}
_ONLY |= {"modalities": [["text"]], "verbosity": ["medium"]}
_TAKEN = _HONOURED | _WITHOUT_EFFECT | _THE_RUNS


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Messages
    schemas: Schemas
    arguments: dict[str, Any]
    """For the chat template."""
    prefill: str | None
    """The text of the last message, if the model is to continue it."""
    at_most: int | None
    stop: tuple[str, ...]
    stream: bool
    may_call: bool
    parallel_calls: bool
    separate_reasoning: bool

    @classmethod
    def of(cls, body: Json, template: ChatTemplate, row: Mapping[str, Any]) -> "ChatRequest":
        """Raises a ValueError that names what can't be honoured."""
        for name, value in body.items():
            if value and name not in _TAKEN and value not in _ONLY.get(name, []):
                raise ValueError(f"`{name}`: {value!r:.80} is not supported.")
        limits = [body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None]
        if limits and (type(limits[0]) is not int or limits[0] < 1):
            raise ValueError(f"`max_tokens` must be a whole number of 1 or more, not {limits[0]!r:.80}.")
        if not body.get("messages"):
            raise ValueError("`messages` is empty.")
        messages, schemas = [tidy(message) for message in body["messages"]], body.get("tools") or []
        if not all(isinstance(schema.get("function", {}).get("name"), str) for schema in schemas):
            raise ValueError("Each of `tools` must be a function with a name.")
        stop = body.get("stop") or []
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"`stop` must be a text or a list of texts, not {stop!r:.80}.")
        try:
            effort = {"reasoning_effort": body["reasoning_effort"]} if body.get("reasoning_effort") else {}
            given = checked_arguments(body.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
            arguments = template.arguments(row) | effort | given
        except ConfigError as error:
            raise ValueError(str(error)) from None
        continued = body.get("continue_final_message", template.continues) and messages[-1]["role"] == "assistant"
        return cls(
            messages=messages,
            schemas=schemas,
            arguments=arguments,
            prefill=messages[-1]["content"] if continued else None,
            at_most=limits[0] if limits else None,
            stop=tuple(stop),
            stream=bool(body.get("stream")),
            may_call=body.get("tool_choice") != "none",
            parallel_calls=body.get("parallel_tool_calls") is not False,
            separate_reasoning=bool(body.get("separate_reasoning")),
        )

    def served(self, turn: Turn, special_markers: bool) -> Json:
        """The message that the agent gets. As in OpenAI's API, it has neither the prefill nor the request's stop."""
        message = turn.message
        if (self.separate_reasoning or special_markers) and turn.text != turn.reply and not turn.broken:
            message |= {"content": turn.reply, "reasoning_content": turn.thinking}
        text = message["content"]
        if self.prefill and (start := text.find(self.prefill.strip())) >= 0:
            text = text[start + len(self.prefill.strip()) :].removeprefix(self.prefill[len(self.prefill.rstrip()) :])
        return message | {"content": any_of(self.stop).split(text, maxsplit=1)[0]}

    def served_so_far(self, turn: Turn, special_markers: bool) -> Json:
        """The same for an unfinished turn. White space at its end may yet be stripped."""
        if self.prefill and self.prefill.strip() not in turn.text:
            return {}
        return {field: text.rstrip() for field, text in self.served(turn, special_markers).items()}
