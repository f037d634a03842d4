"""Finds the prompt and the written responses in each row, and makes the checks that need no tokenizer."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rl_config import Config, ConfigError, DataConfig
from rl_trainer.data.columns import Column, Columns, by_source, value_of
from rl_trainer.data.examples import (
    Example,
    as_messages,
    examine_pictures,
    form_fault,
    illustrated,
    parsed,
    prompt_fault,
    text_of,
    without_nulls,
)
from rl_trainer.data.pictures import Messages, with_pictures
from rl_trainer.data.rows import Row, read_split
from rl_trainer.data.sources import per_source

Text = str | Messages

_SIDES = ("chosen", "rejected")
_LAST_WORD = re.compile(r"\s*\S*\Z")
_JSON_FILE = re.compile(r"\.(jsonl?|ndjson)(\.gz)?\Z", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class WrittenExample(Example):
    """A row for SFT or DPO. Nothing of `prompt` is trained, and in a response the assistant's turns are."""

    responses: tuple[Text, ...] = ()
    """What follows the prompt: one for SFT; for DPO the chosen one, then the rejected one."""
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas of the row's `tools` column."""
    plain: bool = False
    """Whether prompt and responses were cut out of whole texts, so that they are no messages."""

    @property
    def uses_tools(self) -> bool:
        chats = [part for part in (self.prompt, *self.responses) if isinstance(part, list)]
        messages = (message for chat in chats for message in chat)
        return bool(self.tools) or any(message.get("tool_calls") or message["role"] == "tool" for message in messages)


def read_written(config: Config, split: str, rows: Iterable[Mapping[str, Any]] | None = None) -> list[WrittenExample]:
    """The examples of `data.train` or `data.val`, or those of `rows` in their place."""
    return per_source(config, read_split(config, split, rows), _examples)


def _examples(config: Config, found: list[Row]) -> list[WrittenExample]:
    kind = _PairReader if config.algorithm.name == "dpo" else _ChatReader
    readers = {source: kind(Columns(group), config.data) for source, group in by_source(found).items()}
    return examine_pictures([readers[row.part].example(row) for row in found])


def is_trained(message: dict[str, Any]) -> bool:
    """Whether it is a turn of the assistant's. A `weight` of 0 makes one mere context, as in OpenAI's format."""
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)


class _Reader:
    """Makes examples of the rows of one source."""

    def __init__(self, columns: Columns, config: DataConfig, prompt: Column | None) -> None:
        self._columns, self._config, self._prompt = columns, config, prompt
        self._media, self._tools = columns.pictures(config, prompt), columns.detect(["tools"])

    def _read(self, row: Row, column: Column) -> Text:
        """A cell's text, or its messages in the form that templates expect."""
        what = f"the column {'.'.join(column)!r}"
        value = parsed(value_of(row, column), row.origin, what)
        if type(value) in (int, float):
            value = str(value)
        try:
            if isinstance(value, list):
                value = [_tidy(message, row) for message in value]
            fault = form_fault(value)
        except ValueError as error:
            fault = str(error)
        if fault:
            raise ConfigError(f"{row.origin}: {what} {fault}.")
        return without_nulls(value)

    def _read_prompt(self, row: Row) -> Text:
        if not self._prompt:
            raise ConfigError(
                f"{row.origin}: found no prompt. {self._columns.listed} Name the right one with data.prompt_key."
            )
        return self._read(row, self._prompt)

    def _example(self, row: Row, prompt: Text, responses: list[Text], plain: bool = False) -> WrittenExample:
        cells = [value_of(row, column) or None for column in self._media]
        responses = [self._without_blocks(row, response, cells) for response in responses]
        prompt, pictures = illustrated(prompt, row, self._media)
        values, tools = self._columns.values(row), self._schemas(row)
        return WrittenExample(
            prompt,
            None,
            values,
            row.origin,
            pictures,
            source_name=row.source_name,
            responses=(*responses,),
            tools=tools,
            plain=plain,
        )

    def _check_prompt(self, row: Row, prompt: Text, responses: list[Text]) -> None:
        """For a prompt that has a column of its own."""
        starts = [as_messages(response, "assistant")[0] for response in responses]
        if any(start["role"] in ("system", "user") and start in as_messages(prompt) for start in starts):
            raise ConfigError(
                f"{row.origin}: the response repeats a message of the prompt. It must hold only what follows that."
            )
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            if any(start["role"] == "assistant" for start in starts) and not self._config.continue_final_message:
                raise ConfigError(
                    f"{row.origin}: the prompt ends with an assistant message, and the response is another. "
                    "Remove the first, or set data.continue_final_message=true if the response continues it."
                )
        elif fault := prompt_fault(prompt, self._config):
            raise ConfigError(f"{row.origin}: the prompt {fault}.")

    def _without_blocks(self, row: Row, response: Text, cells: list[Any]) -> Text:
        """The response with text as each message's content."""
        if isinstance(response, str):
            return response
        # With no picture to give, a place for one raises.
        images, videos = (list[Any]() if cell else None for cell in cells)
        try:
            texts, pictures = with_pictures(response, images, videos, row.source)
        except ValueError:
            texts = pictures = None
        if pictures or texts is None:
            raise ConfigError(
                f"{row.origin}: a picture comes in or after a turn that is trained. SFT and DPO take pictures only "
                "before the first such turn. Give each later turn a row of its own, with the chat so far as `prompt`."
            )
        result: Messages = texts
        return result

    def _schemas(self, row: Row) -> tuple[dict[str, Any], ...]:
        given = value_of(row, self._tools) or []
        tools = _from_json(given)
        if isinstance(tools, list):
            tools = [_from_json(tool) for tool in tools]
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise ConfigError(
                f"{row.origin}: the column 'tools' must be a list of JSON schemas, not {reprlib.repr(given)}."
            )
        return tuple(tools if isinstance(given, str) else _as_written(tools, row))


class _ChatReader(_Reader):
    """Rows for SFT."""

    def __init__(self, columns: Columns, config: DataConfig) -> None:
        self._completion = columns.named(config.answer_key, "data.answer_key") or columns.detect(["completion"])
        super().__init__(columns, config, columns.prompt(config, self._completion) if self._completion else None)
        named = None if self._completion else columns.named(config.prompt_key, "data.prompt_key")
        self._chat = named or columns.detect(["messages"], self._prompt)

    def example(self, row: Row) -> WrittenExample:
        if self._completion and (value_of(row, self._completion) is not None or not value_of(row, self._chat)):
            prompt, response = self._read_prompt(row), self._read(row, self._completion)
            _check_turns(row, response, "the completion")
            self._check_prompt(row, prompt, [response])
        elif self._chat and isinstance(chat := self._read(row, self._chat), list):
            _check_turns(row, chat, "this chat")
            first = next(index for index, message in enumerate(chat) if is_trained(message))
            prompt, response = chat[:first], chat[first:]
        else:
            pairs = " For `chosen` and `rejected`, set algorithm.name=dpo." if "chosen" in row.values else ""
            raise ConfigError(
                f"{row.origin}: this row has no assistant turn to train on. SFT needs a list of `messages`, or a "
                f"`prompt` and a `completion`. {self._columns.listed} "
                f"If another column holds the completion, name it with data.answer_key.{pairs}"
            )
        turns = [message for message in as_messages(response, "assistant") if is_trained(message)]
        if not any(text_of(turn).strip() or turn.keys() - {"role", "content", "weight"} for turn in turns):
            raise ConfigError(f"{row.origin}: the assistant's turn is empty, so this row has nothing to train on.")
        return self._example(row, prompt, [response])


class _PairReader(_Reader):
    """Rows for DPO."""

    def __init__(self, columns: Columns, config: DataConfig) -> None:
        super().__init__(columns, config, columns.prompt(config, None))
        self._sides = [columns.find(side) for side in _SIDES]

    def example(self, row: Row) -> WrittenExample:
        sides = []
        for name, column in zip(_SIDES, self._sides, strict=True):
            if not column:
                raise ConfigError(
                    f"{row.origin}: this row has no column `{name}`. DPO needs `prompt`, `chosen` and `rejected`, "
                    f"or the last two as whole chats. {self._columns.listed}"
                )
            sides.append(self._read(row, column))
            _check_turns(row, sides[-1], f"`{name}`")
        chosen, rejected = sides
        if as_messages(chosen, "assistant") == as_messages(rejected, "assistant"):
            raise ConfigError(f"{row.origin}: `chosen` and `rejected` are equal, so this pair prefers nothing.")
        prompt = None if value_of(row, self._prompt) is None else self._read_prompt(row)
        if isinstance(chosen, list) and isinstance(rejected, list) and _is_whole(row, chosen, prompt):
            return self._of_chats(row, chosen, rejected)
        if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
            return self._of_texts(row, chosen, rejected)
        prompt = self._read_prompt(row)
        self._check_prompt(row, prompt, sides)
        return self._example(row, prompt, sides)

    def _of_chats(self, row: Row, chosen: Messages, rejected: Messages) -> WrittenExample:
        """The messages with which both begin are the prompt. Turns among them would cancel in the loss."""
        common = next((at for at, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]), None)
        common = min(len(chosen), len(rejected)) if common is None else common
        if not common:
            raise ConfigError(
                f"{row.origin}: `chosen` and `rejected` have no prompt in common. "
                "Give the row a `prompt`, or begin both with the same message."
            )
        for name, chat in zip(_SIDES, (chosen, rejected), strict=True):
            _check_turns(row, chat[common:], f"`{name}`, after the messages that both sides have,")
        return self._example(row, chosen[:common], [chosen[common:], rejected[common:]])

    def _of_texts(self, row: Row, chosen: str, rejected: str) -> WrittenExample:
        """The whole words with which both begin are the prompt."""
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        prompt = common[: len(common) - len(_last_word(common))]
        if not prompt.strip():
            raise ConfigError(
                f"{row.origin}: found no prompt, and `chosen` and `rejected` don't begin alike. "
                f"{self._columns.listed} Name the prompt's with data.prompt_key."
            )
        return self._example(row, prompt, [chosen[len(prompt) :], rejected[len(prompt) :]], plain=True)


def _last_word(text: str) -> str:
    """The end of `text`, from the white space before its last word. That word is empty after a space."""
    found = _LAST_WORD.search(text[-200:])
    return found[0] if found else ""


def _is_whole(row: Row, side: Messages, prompt: Text | None) -> bool:
    """Whether a side holds the prompt too. Many data sets have it there, and also in a column."""
    if prompt is None:
        return True
    if isinstance(prompt, list):
        return side[: len(prompt)] == prompt
    if side[0]["role"] == "assistant":
        return False
    if not any(prompt.strip() in text_of(message) for message in side):
        raise ConfigError(f"{row.origin}: `chosen` is a whole chat, but none of its messages has the row's prompt.")
    return True


def _check_turns(row: Row, response: Text, what: str) -> None:
    messages = as_messages(response, "assistant")
    if not any(map(is_trained, messages)):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        found = f" Its roles are: {roles}." if roles else ""
        raise ConfigError(f"{row.origin}: {what} has no assistant turn to train on.{found}")


def _tidy(message: Any, row: Row) -> Any:
    """A message with its tool calls as templates expect them. Raises `ValueError` with the end of a sentence."""
    if not isinstance(message, dict):
        return message
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f"has a message whose `weight` is {reprlib.repr(message['weight'])}, and neither 0 nor 1")
    content = message.get("content")
    if isinstance(content, list):
        if not all(_is_block(block) for block in content):
            raise ValueError(f"has the content {reprlib.repr(content)}, which is no list of blocks with a `type`")
        message = message | {"content": [_without_none(block, deep=False) for block in content]}
    if "tool_calls" not in message:
        return message
    calls = _from_json(message["tool_calls"] or [])
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    return (
        {"content": ""}
        | message
        | {"tool_calls": [_tidy_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]}
    )


def _is_block(block: Any) -> bool:
    if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
        return False
    return block["type"] != "text" or isinstance(block.get("text"), str)


def _tidy_call(call: Any, row: Row) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"has a tool call without a function's `name`: {reprlib.repr(call)}")
    given = function.get("arguments") or {}
    arguments = _from_json(given) if isinstance(given, str) else _as_written(given, row)
    if not isinstance(arguments, dict):
        raise ValueError(f"has a tool call whose `arguments` are no JSON object: {reprlib.repr(given)}")
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _from_json(value: Any) -> Any:
    """What a text spells in JSON. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_written(value: Any, row: Row) -> Any:
    """Arrow gives each object the fields of all others as nulls. Only in a JSON file is a null surely meant."""
    return value if _JSON_FILE.search(row.source) else _without_none(value, deep=True)


def _without_none(value: Any, deep: bool) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(inner, deep) if deep else inner for key, inner in value.items() if inner is not None}
    return [_without_none(inner, deep) for inner in value] if isinstance(value, list) else value
