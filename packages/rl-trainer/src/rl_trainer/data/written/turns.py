"""Finds the text that the model would write in each of a chat's assistant turns, and what it would read before.

No template says which text is the assistant's. So each turn is found from two renderings: the chat before it with the
generation prompt, and the chat up to and including it. Where the next turn's prompt goes on from there, both turns are
one sequence. Where the template has rewritten something, as Qwen3's drops earlier thinking, a new sequence begins.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_config.support.thinking import MARKERS, open_marker, split_thinking
from rl_rollout.chat import MARK, NEXT, PROBE, USER, ChatTemplate, Escaper, any_of, marked_calls
from rl_trainer.data.examples import as_messages, text_of
from rl_trainer.data.pictures import Messages
from rl_trainer.data.prompts import why_no_template, with_system_prompt
from rl_trainer.data.written.reading import Text, WrittenExample, is_trained

Pieces = list[str]
"""One sequence's text: the prompt, a trained turn, and then by turns what is only read and what is trained."""

_REASONING = ("reasoning_content", "reasoning", "thinking")
_THINKING = any_of([*MARKERS, *MARKERS.values()])
_CLOSER = any_of(MARKERS.values())
_CLOSED_THINKING = re.compile(rf"(?:{_CLOSER.pattern})\s*\Z")


@dataclass(frozen=True)
class Rendered:
    sides: list[list[Pieces]]
    """The sequences of each response."""
    escaped: bool = False
    """Whether a message spells a control token, so that only `Turns.escaper` can encode the pieces."""
    was_cut: bool = False

    def cut(self, longest: int) -> "Rendered":
        """With no piece of more than `longest` characters. The start of a huge text shows that it is too long."""
        if all(len(piece) <= longest for side in self.sides for pieces in side for piece in pieces):
            return self
        sides = [[[piece[:longest] for piece in pieces] for pieces in side] for side in self.sides]
        return Rendered(sides, self.escaped, was_cut=True)


class Turns:
    """Renders examples with the run's chat template, or as plain text where there is none."""

    def __init__(self, template: ChatTemplate, config: DataConfig) -> None:
        self._template, self._config, tokenizer = template, config, template.tokenizer
        self.no_template = why_no_template(config, tokenizer)
        ends = {token for token, number in template.added.items() if number in template.stop_ids} | {template.turn_end}
        self._ends = any_of(ends)
        self._final_end = re.compile(rf"(?:{self._ends.pattern})\s*\Z")
        self._special = any_of(template.special)
        self._end_escaper = Escaper(tokenizer, ends & template.added.keys())
        source = template.source + (template.tool_prelude if template.source else "")
        self.escaper = Escaper(tokenizer, [x for x in template.added if x in template.special or x in source])

    def render(self, example: WrittenExample) -> Rendered:
        try:
            return self._plain(example) if self.no_template else self._chat(example)
        except ConfigError as error:
            raise ConfigError(f"{example.origin}: {error}") from None

    def _plain(self, example: WrittenExample) -> Rendered:
        prompt, end = example.prompt, self._template.tokenizer.eos_token
        texts = [response for response in example.responses if isinstance(response, str)]
        if not isinstance(prompt, str) or len(texts) < len(example.responses):
            raise ConfigError(f"a list of messages needs a chat template, but {self.no_template}.")
        if example.tools:
            raise ConfigError(f"the column 'tools' needs a chat template, but {self.no_template}.")
        if not end:
            raise ConfigError("the model's tokenizer has no eos_token, so nothing can end a response.")
        texts = [self._final_end.sub("", text) for text in texts]
        escaped = [self._end_escaper.escaped(text) for text in texts]
        return Rendered([[[prompt, text + str(end)]] for text in escaped], escaped != texts)

    def _chat(self, example: WrittenExample) -> Rendered:
        if example.plain:
            raise ConfigError(
                "`chosen` and `rejected` are whole texts, which a chat template can't divide into turns. "
                "Give the row a `prompt`, or set data.chat_template=false to train on the texts as they are."
            )
        before = self._template.tool_prelude if example.uses_tools else ""
        chat = _Chat(self._template, list(example.tools), self._template.arguments(example.row), before)
        sides, escaped = [], False
        for response in example.responses:
            messages, first, prefill = self._messages(example.prompt, response)
            messages = [self._with_reasoning_apart(message) for message in messages] if not prefill else messages
            safe = [self._escaped(message) for message in messages]
            escaped |= safe != messages
            sides.append(self._sequences(chat, safe, first, prefill))
        return Rendered(sides, escaped)

    def _messages(self, prompt: Text, response: Text) -> tuple[Messages, int, str]:
        """The whole chat, the number of the response's first message, and the start of that which is not trained."""
        before, after, prefill = as_messages(prompt), as_messages(response, "assistant"), ""
        if self._template.prefill(before) is not None and is_trained(after[0]):
            prefill = text_of(before[-1])
            before, after = before[:-1], [after[0] | {"content": prefill + text_of(after[0])}, *after[1:]]
        messages = with_system_prompt(before + after, self._config)
        return messages, len(messages) - len(after), prefill

    def _with_reasoning_apart(self, message: dict[str, Any]) -> dict[str, Any]:
        """Moves thinking from `content` to `reasoning_content`, if the template would add an empty one."""
        if message["role"] != "assistant" or not _begins_with_thinking(message) or not self._wants_reasoning_apart:
            return message
        thinking, reply = split_thinking(text_of(message))
        return message | {"content": reply, "reasoning_content": thinking}

    @functools.cached_property
    def _wants_reasoning_apart(self) -> bool:
        def after_question(**fields: str) -> str:
            chat = [{"role": "user", "content": NEXT}, {"role": "assistant", **fields}]
            return self._template.probe(chat, [], prompt=False).partition(NEXT)[2]

        doubles = len(_CLOSER.findall(after_question(content="<think>a</think>b"))) > 1
        return doubles and MARK in after_question(content="b", reasoning_content=MARK)

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """A tool's result stays text, as in a rollout. So does an end of turn that the assistant only spells."""
        if message["role"] == "tool":
            return dict(self.escaper.escaped(message))
        if message["role"] != "assistant" or not isinstance(content := message.get("content") or "", str):
            return message
        return dict(self._end_escaper.escaped(message | {"content": self._final_end.sub("", content)}))

    def _sequences(self, chat: "_Chat", messages: Messages, first: int, prefill: str) -> list[Pieces]:
        sequences: list[Pieces] = []
        so_far = ""
        for index in range(first, len(messages)):
            if not is_trained(messages[index]):
                continue
            prompt, turn = self._turn(chat, messages[:index], messages[index])
            if prefill and index == first:
                whole = prompt + turn
                prompt = chat.text([*messages[:index], {"role": "assistant", "content": prefill}], continued=True)
                if not whole.startswith(prompt):
                    raise ConfigError(
                        "the chat template writes the prompt's last message in another way once the response is added "
                        "to it, so data.continue_final_message can't tell the two apart."
                    )
                turn = whole[len(prompt) :]
            if sequences and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], turn]
            else:
                sequences.append([prompt, turn])
            so_far = prompt + turn
        return sequences

    def _turn(self, chat: "_Chat", history: Messages, message: dict[str, Any]) -> tuple[str, str]:
        """The text that the model reads before this turn, and the turn up to and including its end."""
        marked = {"role": "assistant", "content": MARK}
        prompt = chat.text(history, prompt=True) if history else chat.text([marked]).partition(MARK)[0]
        where, missing = f"the assistant's message that begins {text_of(message)[:30]!r}", None
        if _CLOSED_THINKING.search(prompt[-40:]) and (
            _begins_with_thinking(message) or any(map(message.get, _REASONING))
        ):
            raise ConfigError(
                f"{where} has thinking, but the chat template's generation prompt has already ended it. Turn thinking "
                "on in data.chat_template_kwargs, or take it out of the data."
            )
        for candidate in self._candidates(chat, history, message, prompt):
            turn = self._ended(candidate, message)
            if not (missing := _missing(message, turn)):
                return prompt, turn
        if missing:
            raise ConfigError(
                f"the chat template leaves out {missing} of {where}, so it would not be trained. "
                "Move it to where the template reads it, or set model.chat_template."
            )
        if opener := open_marker(prompt):
            raise ConfigError(
                f"the chat template opens each turn with {opener}, but {where} doesn't. Begin its `content` with "
                "its thinking, turn thinking off in data.chat_template_kwargs, or set model.chat_template."
            )
        raise ConfigError(
            f"the chat template's turns can't be told apart: with {where}, the chat doesn't go on from its generation "
            f"prompt, which ends with {prompt[-40:]!r}. Check data.chat_template_kwargs, or set model.chat_template."
        )

    def _candidates(self, chat: "_Chat", history: Messages, message: dict[str, Any], prompt: str) -> Iterator[str]:
        """Texts that may follow `prompt` in this turn, the surest first. Each may go on past the turn's end."""
        whole = chat.text([*history, message])
        if whole.startswith(prompt):
            yield whole[len(prompt) :]
        if not history:
            return
        # Compare only what follows the last message, since Mistral's template moves the system prompt there.
        history = [*history[:-1], history[-1] | {"content": NEXT}]
        marked = {"role": "assistant", "content": MARK}
        texts = chat.text(history, prompt=True), chat.text([*history, message]), chat.text([*history, marked])
        if not all(text.count(NEXT) == 1 for text in texts):
            return
        opening, turn, blank = (text.partition(NEXT)[2] for text in texts)
        header, found, closing = blank.partition(MARK)
        if not (found and header):
            return
        if turn.startswith(opening):
            yield turn[len(opening) :]
        if not opening.startswith(header):
            return
        # Only the generation prompt has `extra`. It opens the thinking, or holds an empty one.
        extra, content = opening[len(header) :], text_of(message)
        if content.startswith(extra.strip()) and not message.get("tool_calls"):
            # DeepSeek-R1's template drops the thinking even from the last turn.
            yield content.removeprefix(extra if content.startswith(extra) else extra.strip()) + closing
        elif not open_marker(extra) and turn.startswith(header) and not _THINKING.search(turn):
            yield turn[len(header) :]

    def _ended(self, text: str, message: dict[str, Any]) -> str:
        """`text` up to and including the token at which a sampler would stop."""
        if end := self._ends.search(text):
            return text[: end.end()]
        if message.get("tool_calls") and self._call_end:
            head, found, _ = text.rpartition(self._call_end)
            return (head if found else text) + self._call_end
        if not self._template.turn_end:
            raise ConfigError(
                "the chat template's turns can't be told apart: no token ends the assistant's, so the model could not "
                "learn to stop. Set model.chat_template to one that ends each turn with a token, such as eos_token."
            )
        # In GLM's template a turn has no end of its own. The model writes the token that begins the next message.
        return text + self._template.turn_end

    @functools.cached_property
    def _call_end(self) -> str:
        """The special token that ends a turn with tool calls, for a model that doesn't list it among its stops."""
        chat = [USER, marked_calls([NEXT])]
        result = {"role": "tool", "name": NEXT, "tool_call_id": chat[1]["tool_calls"][0]["id"], "content": "0"}
        alone = self._template.probe(chat, PROBE, prompt=False).partition(MARK)[2]
        answered = self._template.probe([*chat, result], PROBE, prompt=False).partition(MARK)[2]
        if closing := self._special.findall(alone):
            return str(closing[-1])
        following = self._special.search(answered)
        return following[0] if following else ""


@dataclass(frozen=True)
class _Chat:
    """The template with one row's tools and arguments."""

    template: ChatTemplate
    tools: list[dict[str, Any]]
    arguments: Mapping[str, Any]
    before: str

    def text(self, messages: Messages, prompt: bool = False, continued: bool = False) -> str:
        try:
            return self.template.render(
                messages, self.tools, self.arguments, prompt=prompt, continued=continued, before=self.before
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ConfigError(f"the model's chat template fails on this chat: {error}") from None


def _begins_with_thinking(message: dict[str, Any]) -> bool:
    return text_of(message).lstrip().startswith((*MARKERS,))


def _missing(message: dict[str, Any], turn: str) -> str | None:
    """The first part of the message that the turn's text lacks. White space and markers of thinking don't count."""
    turn = "".join(turn.split())
    for key in ("content", *_REASONING):
        value = text_of(message) if key == "content" else message.get(key)
        if isinstance(value, str) and not all("".join(part.split()) in turn for part in _THINKING.split(value)):
            return f"the `{key}`"
    for call in message.get("tool_calls", ()):
        if "".join(call["function"]["name"].split()) not in turn:
            return f"the call of {call['function']['name']}"
    return None
