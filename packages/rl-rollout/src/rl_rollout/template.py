"""A model's chat template with a run's settings. What it does is found out by rendering small chats."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, DataConfig
from rl_rollout import prelude

Messages = list[dict[str, Any]]
Schemas = list[dict[str, Any]]

MARK, NEXT = "7_304_918_256", "qzprobezq"
"""Texts that no template writes of its own."""
USER = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
PROBE = [{"type": "function", "function": {"name": NEXT, "description": "Probe.", "parameters": _PARAMETERS}}]

# These would go to `apply_chat_template` itself, and never reach the template.
_RESERVED = {"messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length", "tokenizer_kwargs"}
_RESERVED |= {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
_SPELT_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class ChatTemplate:
    """`stop_ids` are those that the model declares, and `vocab_size` is the number of rows of its embedding."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Iterable[int] = (),
        data: DataConfig | None = None,
        vocab_size: int | None = None,
    ) -> None:
        data = data or DataConfig()
        self.tokenizer, self.vocab_size, self.continues = tokenizer, vocab_size, data.continue_final_message
        self.defaults = checked_arguments(data.chat_template_kwargs, "data.chat_template_kwargs")
        self.added: dict[str, int] = {}
        """The ids of the tokens that are matched whole, wherever a text spells them."""
        self.special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        with contextlib.suppress(NotImplementedError):  # Mistral's own tokenizer lists only its special tokens.
            for number, token in tokenizer.added_tokens_decoder.items():
                if not token.content.isspace():
                    self.added[token.content] = number
                if token.special:
                    self.special[token.content] = number
        self.added |= self.special
        self._declared = frozenset(stop_ids) | ({tokenizer.eos_token_id} - {None})
        self.turn_end = self._find_turn_end() if tokenizer.chat_template and data.chat_template is not False else ""
        """What ends the assistant's last turn; empty if the template has nothing for that."""
        self.stop_ids: frozenset[int] = self._declared | {
            self.added[end] for end in {self.turn_end} & self.added.keys()
        }
        self.stop_text = "" if self.turn_end in self.added else self.turn_end
        """The end of a turn, if the tokenizer has no token for it."""

    @property
    def source(self) -> str:
        """The text of the template; or of all of them, where the tokenizer has several."""
        template = self.tokenizer.chat_template
        return "".join(template.values()) if isinstance(template, dict) else template or ""

    def arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The settings' arguments for the template, and over them those of the row."""
        of_row = row.get("chat_template_kwargs")
        if of_row is None or of_row == "":
            return self.defaults
        if isinstance(of_row, str):
            with contextlib.suppress(ValueError):
                of_row = json.loads(of_row)
        return self.defaults | checked_arguments(of_row, "The column chat_template_kwargs")

    def prefill(self, prompt: str | Messages) -> str | None:
        """The start of the response, if the prompt's last message is that."""
        if not self.continues or isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
            return None
        content = prompt[-1].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)

    def render(
        self,
        messages: Messages,
        schemas: Schemas,
        arguments: Mapping[str, Any],
        *,
        prompt: bool = True,
        continued: bool = False,
        before: str = "",
    ) -> str:
        """With the generation prompt, unless the last message is `continued`. `before` is Jinja that runs first."""
        given: dict[str, Any] = {**arguments, "tools": schemas or arguments.get("tools")}
        if before:
            given["chat_template"] = before + self.tokenizer.get_chat_template(None, given["tools"])
        given |= {"continue_final_message": True} if continued else {"add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **given))

    def probe(self, messages: Messages, schemas: Schemas, prompt: bool = True) -> str:
        """Empty if the template refuses the chat."""
        try:
            return self.render(messages, schemas, self.defaults, prompt=prompt)
        except Exception:  # A template is a program, and refuses what it can't show by raising anything.
            return ""

    @functools.cached_property
    def shows_schemas(self) -> bool:
        return NEXT in self.probe([USER], PROBE)

    @functools.cached_property
    def shows_calls(self) -> bool:
        return self.shows_schemas and MARK in self.probe([USER, marked_calls([NEXT])], PROBE, prompt=False)

    @property
    def has_python_calls(self) -> bool:
        """Whether it is of the LFM2 family, whose first template doesn't show how the model writes a call."""
        return self.shows_schemas and prelude.PYTHON_CALLS in self.added

    @functools.cached_property
    def tool_prelude(self) -> str:
        """Jinja that writes into the messages what the template would leave out: schemas, calls and results."""
        if self.shows_calls:
            return ""
        has_system = MARK in self.probe([{"role": "system", "content": MARK}, USER], [])
        return prelude.for_tools(self.shows_schemas, has_system, self.has_python_calls)

    def standalone(self, with_tools: bool) -> str | dict[str, str] | None:
        """A template that writes the run's prompts without the run's settings. None if the tokenizer's own does."""
        template = self.tokenizer.chat_template
        before = template and prelude.for_defaults(self.defaults) + (self.tool_prelude if with_tools else "")
        if not before:
            return None
        return (
            {name: before + text for name, text in template.items()}
            if isinstance(template, dict)
            else before + template
        )

    def after_turn(self, last: bool) -> str:
        """What follows an assistant's text, up to the end of the chat or to the text of the user's next message."""
        chat = [USER, {"role": "assistant", "content": MARK}, *([] if last else [{"role": "user", "content": NEXT}])]
        # Some templates fail without tools.
        text = self.probe(chat, [], prompt=False) or self.probe(chat, PROBE, prompt=False)
        return text.partition(MARK)[2].partition(NEXT)[0]

    def first_token(self, text: str) -> str:
        """The first special token in `text`, or else the first added one."""
        found = any_of(self.special).search(text) or any_of(self.added).search(text)
        if not found:
            return ""
        # Some templates close the text with one token, and then the turn with the one that the model declares.
        declared = any_of(token for token, number in self.added.items() if number in self._declared)
        return (declared.match(text, found.end()) or found)[0] if not declared.fullmatch(found[0]) else found[0]

    def _find_turn_end(self) -> str:
        closing, between = self.after_turn(last=True), self.after_turn(last=False)
        if token := self.first_token(closing):
            return token
        if (spelt := _SPELT_MARKER.match(closing.strip())) and between.strip().startswith(spelt[0]):
            return spelt[0]
        # GLM's turn has no end of its own: the model writes the token that begins the next message.
        following = any_of(self.special).match(between.strip())
        return following[0] if following else ""


def checked_arguments(given: Any, what: str) -> dict[str, Any]:
    """Without nulls, which Parquet gives a row for the arguments of other rows."""
    if not isinstance(given, Mapping) or not all(str(name).isidentifier() for name in given):
        raise ConfigError(f'{what} must be a mapping such as {{"enable_thinking": false}}, not {given!r:.80}.')
    if reserved := sorted(_RESERVED & given.keys()):
        raise ConfigError(f"{what} can't set `{reserved[0]}`, which is no argument of a template.")
    return {name: value for name, value in given.items() if value is not None}


def tool_call(identifier: str, function: dict[str, Any]) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": function}


def marked_calls(names: list[str], ids: Iterable[str] = ("c00000000",)) -> dict[str, Any]:
    """A turn with these calls, whose last argument is the mark. Mistral's template wants ids of nine characters."""
    calls = [tool_call(i, {"name": name, "arguments": {}}) for i, name in zip(ids, names, strict=True)]
    calls[-1]["function"]["arguments"] = {"x": MARK}
    return {"role": "assistant", "content": "", "tool_calls": calls}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
