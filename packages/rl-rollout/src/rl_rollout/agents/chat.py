"""Between messages and ids, in the way of the model's chat template."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from rl_config import ConfigError
from rl_controller.models import opened, opening_ids
from rl_rollout.agent import AgentLoop
from rl_rollout.agents.calls import FORMATS, HERMES, LFM2, Format, own_formats
from rl_rollout.agents.escaping import Escaper
from rl_rollout.agents.messages import has_pictures, tidy
from rl_rollout.base import Generation, Request
from rl_rollout.reading import ANALYSIS, MESSAGE_END, Turn
from rl_rollout.template import (
    MARK,
    NEXT,
    PROBE,
    USER,
    ChatTemplate,
    Messages,
    Schemas,
    any_of,
    marked_calls,
    tool_call,
)

_STAND_IN = tool_call("c00000000", {"name": "unknown"})
"""The call that a template is told of before a result that follows no readable one."""
_HALF_A_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_GPT_OSS_HEADER = r"<\|start\|>assistant|<\|channel\|>\w+"


class ChatLoop(AgentLoop):
    """The base of the loops with several turns."""

    def __init__(self, template: ChatTemplate, key: str) -> None:
        super().__init__(template.tokenizer, template)
        if not template.source:
            raise ConfigError(
                f"{key} needs a chat template, and the tokenizer of model.path has none. Set model.chat_template."
            )
        self._key, self._opening = key, opening_ids(self.tokenizer)
        self._special = re.compile(f"{_GPT_OSS_HEADER}|{any_of(template.special).pattern}")
        source, rows = template.tool_prelude + template.source, template.vocab_size
        markers = {*self.reader.markers, *self.reader.markers.values()}
        control = [
            token for token in template.added if token in template.special or token in markers or token in source
        ]
        beyond = [token for token, number in template.added.items() if rows and number >= rows]
        self.escaper = Escaper(self.tokenizer, [*control, *beyond])
        closers = self.reader.markers | {ANALYSIS: MESSAGE_END}
        self._closers, self._thinking = closers, any_of([*closers, *set(closers.values()) - {MESSAGE_END}])

        self._ends = {template.turn_end, template.first_token(template.after_turn(last=False))}
        self._ends |= {self.reader.decode([number], special=True) for number in self.stop_ids}
        """What the template may have where the model ends a turn."""
        before_user = template.probe([{"role": "user", "content": MARK}], []).partition(MARK)[0]
        self._openers = set(any_of(template.added).findall(before_user)[-1:])
        """Tokens that begin a message. If one ends the model's turn too, the next message can't do without it."""

    @functools.cached_property
    def format(self) -> Format:
        """How the model writes a call. From now on, the tokens that end such a turn are stops."""
        found = self._find_format()
        markers = {*found.ends, found.result_opener or ""} & self.template.added.keys()
        self.stop_ids |= {self.template.added[token] for token in markers}
        self._ends, self._openers = self._ends | markers, self._openers | (markers - set(found.ends))
        return found

    def _find_format(self) -> Format:
        template, declared = self.template, own_formats(getattr(self.tokenizer, "response_template", None))
        prompt = template.probe([USER], PROBE)
        if template.has_python_calls and not declared and LFM2.field["content"] not in CONTENT_PARSERS:
            raise ConfigError(f"{self._key}: the tool calls of LFM2 need a newer transformers. Install 5.25 or later.")
        if template.shows_calls:
            whole = template.probe([USER, marked_calls([NEXT])], PROBE, prompt=False)
            # A marker that only the prompt has, such as <think>, may begin as that of a call does.
            shared = _HALF_A_MARKER.sub("", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
            turn = whole[len(shared) :]
            end = any_of(self._ends).search(turn, turn.find(MARK))
            for candidate in [*declared, *FORMATS]:
                text = turn[: end.start()] if end else turn
                calls = self._calls(
                    candidate, text[self._thinking_end(text, candidate) :], end[0] if end else "", PROBE
                )
                if [(call["name"], call["arguments"]) for call in calls or []] == [(NEXT, {"x": MARK})]:
                    return candidate
        if declared:
            return declared[-1]
        if template.has_python_calls:
            return LFM2
        if not template.shows_schemas or (not template.shows_calls and "<tool_call>" in prompt):
            return HERMES
        names = ", ".join(dict.fromkeys(known.name for known in FORMATS))
        raise ConfigError(
            f"{self._key}: the chat template of {self.tokenizer.name_or_path} writes tool calls in none of the known "
            f"formats ({names}). Give its tokenizer a response_template, or set model.chat_template."
        )

    def chat_text(
        self, messages: Messages, schemas: Schemas, arguments: Mapping[str, Any], continued: bool = False
    ) -> str:
        messages = [message if has_pictures(message) else tidy(message) for message in messages]
        before = self.template.tool_prelude
        return self.template.render(messages, schemas, arguments, continued=continued, before=before)

    def prompt_ids(
        self, messages: Messages, schemas: Schemas, arguments: Mapping[str, Any], continued: bool = False
    ) -> list[int]:
        return opened(self._encode(self.chat_text(messages, schemas, arguments, continued)), self._opening)

    def observation_ids(
        self, reply: dict[str, Any], ending: str, new: Messages, schemas: Schemas, arguments: Mapping[str, Any]
    ) -> list[int]:
        """What comes between the sampled `reply` and the next turn, to show the `new` messages.

        `ending` is what ended the reply, if the model ended it. The result is cut from a small chat of its own, so it
        doesn't matter how the template rewrites earlier turns.
        """
        calls = reply.get("tool_calls")
        if not calls and new[0]["role"] == "tool":
            calls = [_STAND_IN]
            new = [{"name": _STAND_IN["function"]["name"], "tool_call_id": _STAND_IN["id"]} | new[0], *new[1:]]
        turn = {"role": "assistant", "content": MARK}
        if calls and self.template.shows_calls:
            turn = marked_calls([call["function"]["name"] for call in calls], [call["id"] for call in calls])
        turn, *new = self.escaper.escaped([turn, *new])
        text, blank = (
            self.chat_text([USER, turn, *after], schemas, arguments).partition(MARK)[2]
            for after in (new, [{**new[0], "content": NEXT}, *new[1:]])
        )
        if not text:
            raise ConfigError(f"{self._key}: the chat template of model.path leaves out the model's earlier turns.")
        gap = blank.partition(NEXT)[0]
        found = any_of(self._ends).search(gap)
        start = found or self._special.search(gap)
        text = text[start.start() if start else 0 :]
        if not (found and ending) or (found[0] in self._openers and found[0] != ending):
            return self._encode(text)
        if found[0] not in self.template.added:
            return self._encode(text.removeprefix(found[0]))
        # With the token that ends the turn in front, no tokenizer takes the text for the start of a sequence.
        return self._encode(text)[1:]

    def ending(self, request: Request, generation: Generation) -> str:
        """The text of what ended a turn. Empty if it was cut, by a limit or by one of the user's stop strings."""
        ids, stop_text = generation.id_array, self.template.stop_text
        if generation.finish_reason != "stop":
            return ""
        if int(ids[-1]) in request.params.stop_ids or not request.params.stop:
            return self.reader.decode(ids[-1:], special=True) or " "
        return (
            stop_text
            if stop_text and stop_text in self.reader.decode(ids[-len(stop_text.encode()) :], special=True)
            else ""
        )

    def read(
        self, request: Request, generation: Generation, schemas: Schemas, number: int, prefill: str | None = None
    ) -> Turn:
        """The episode's turn of that `number`. Without `schemas`, nothing in it is a call."""
        context = request.history or request.prompt_ids
        written = functools.partial(self.reader.written, context, generation.id_array, request.params.stop_ids, prefill)
        if not schemas:
            return self.reader.turn(written())
        text, ending = written(special=True), self.ending(request, generation)
        start = self._thinking_end(text, self.format)
        left, has_calls = self.format.without_calls(text[start:] + ending)
        if not has_calls:
            return self.reader.turn(written())
        thought, left = self.reader.unshown.sub("", text[:start]), self._special.sub("", left.removesuffix(ending))
        parts = (thought + left).strip(), self.reader.split(thought)[0], left.strip()
        if (found := self._calls(self.format, text[start:], ending, schemas)) is None:
            return Turn(*parts, broken=thought + text[start:])
        calls = [
            tool_call(self._call_id(call.pop("id")) or f"c{number:04}{index:04}", call)
            for index, call in enumerate(found)
        ]
        return Turn(*parts, calls=calls)

    def read_unfinished(self, request: Request, ids: Sequence[int], has_tools: bool, prefill: str | None) -> Turn:
        """A turn that is being sampled, without what may yet become a call, a marker, a stop or a whole character."""
        context, array = request.history or request.prompt_ids, np.asarray(ids, dtype=np.int64)
        text = self.reader.written(context, array, request.params.stop_ids, prefill, special=has_tools)
        text = text.rstrip("\ufffd")
        if has_tools:
            start = self._thinking_end(text, self.format)
            text = self.reader.unshown.sub("", text[:start] + self.format.before_calls(text[start:]))
        endings = [*self.reader.markers, *self.reader.markers.values(), *request.params.stop]
        begun = [size for ending in endings for size in range(1, len(ending)) if text.endswith(ending[:size])]
        return self.reader.turn(text[: len(text) - max(begun, default=0)])

    def _calls(self, form: Format, text: str, ending: str, schemas: Schemas) -> list[dict[str, Any]] | None:
        # A tokenizer's response template may close a call with the token that ends the turn.
        return form.calls(text, schemas) or (form.calls(text + ending, schemas) if ending else None)

    def _call_id(self, written: Any) -> str | None:
        """The id that the model gave its call, if the template takes it."""
        if isinstance(written, str) and written and self.template.probe([USER, marked_calls([NEXT], [written])], PROBE):
            return written
        return None

    def _thinking_end(self, text: str, form: Format) -> int:
        """Where calls may begin. One that the model only thinks about isn't made."""
        end = 0
        while marker := self._thinking.search(text, end):
            if marker[0] not in self._closers:
                end = marker.end()
            elif form.without_calls(text[end : marker.start()])[1]:
                break  # The marker is in a call's arguments.
            elif (found := text.find(closer := self._closers[marker[0]], marker.end())) < 0:
                return len(text)
            else:
                end = found + len(closer)
        return end

    def _encode(self, text: str) -> list[int]:
        ids = self.escaper.encode(text)
        if ids and (rows := self.template.vocab_size) and max(ids) >= rows:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise ConfigError(
                f"{self._key}: the chat has the token {token}, for which the model's embedding has no row."
            )
        return ids
