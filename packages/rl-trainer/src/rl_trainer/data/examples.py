"""Finds the prompt and the answer in each row."""

import json
import re
import reprlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_config.support.host import usable_cpus
from rl_trainer.data.columns import ABSENT, ANSWER_COLUMNS, Column, Columns, by_source, cell, value_of
from rl_trainer.data.pictures import Messages, Pictures, with_pictures
from rl_trainer.data.rows import Row

_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str | Messages
    """As the row has it, but with a bare block such as `{"type": "image"}` in the place of each picture."""
    answer: Any
    """None where the source has no answer column."""
    row: dict[str, Any]
    """Every column. One like `Final Answer` is also there as `final_answer`, unless that would be ambiguous."""
    origin: str
    pictures: Pictures | None = None
    shapes: tuple[Any, ...] = ()
    """Equal for two rows whose pictures take equally many tokens."""
    source_name: str | None = None
    """The name that the config gives to its source."""

    @property
    def data_source(self) -> str | None:
        """The row's column of that name."""
        source = self.row.get("data_source")
        return None if source is None else str(source) or None

    @property
    def source(self) -> str | None:
        """What rewards, metrics and samples files know its source as."""
        return self.source_name or self.data_source

    @property
    def columns(self) -> dict[str, Any]:
        """The row as users' code gets it: with its source's name as `source`, unless it has such a column."""
        return {"source": self.source_name} | self.row if self.source_name else self.row


def to_examples(rows: Iterable[Row], config: DataConfig, *, prompt_required: bool = True) -> list[Example]:
    """One example for each row. Without `prompt_required`, a source that has no prompt column gets "" as prompt."""
    rows = list(rows)
    columns = {source: _choose_columns(group, config, prompt_required) for source, group in by_source(rows).items()}
    return examine_pictures([_example(row, config, *columns[row.part]) for row in rows])


def examine_pictures[E: Example](examples: list[E]) -> list[E]:
    """Reads all pictures once, and notes their shapes and checksums in `examples`."""
    pool, places = ThreadPoolExecutor(usable_cpus()), [at for at, example in enumerate(examples) if example.pictures]
    try:
        for at, example in zip(places, pool.map(_examined, [examples[at] for at in places]), strict=True):
            examples[at] = example
    finally:
        pool.shutdown(cancel_futures=True)
    return examples


def _examined[E: Example](example: E) -> E:
    assert example.pictures
    shapes, checksum = example.pictures.examine(example.origin)
    # A run knows its data by the rows, in which a path says nothing of its file.
    return replace(example, shapes=shapes, row=example.row | {"pictures_checksum": checksum})


def _choose_columns(
    rows: list[Row], config: DataConfig, prompt_required: bool
) -> tuple[Columns, Column | None, Column | None, list[Column | None]]:
    """The columns of one source, and among them those of the prompt, the answer, and the images and videos."""
    columns = Columns(rows)
    answer = columns.named(config.answer_key, "data.answer_key")
    if config.prompt_key and not prompt_required:
        prompt = columns.find(config.prompt_key)
    else:
        prompt = columns.prompt(config, answer)
    if not prompt and prompt_required:
        raise ConfigError(
            f"Found no prompt in {columns.source}. {columns.listed} Name the right one with data.prompt_key."
        )
    return columns, prompt, answer or columns.detect(ANSWER_COLUMNS, prompt), columns.pictures(config, prompt)


def _example(
    row: Row,
    config: DataConfig,
    columns: Columns,
    prompt_column: Column | None,
    answer_column: Column | None,
    media: list[Column | None],
) -> Example:
    prompt, answer = cell(row, prompt_column) if prompt_column else "", answer_column and cell(row, answer_column)
    if prompt is ABSENT or answer is ABSENT:
        name = ".".join((prompt_column if prompt is ABSENT else answer_column) or ())
        raise ConfigError(f"{row.origin}: this row lacks the column {name!r}, which other rows have.")
    prompt, pictures = illustrated(parsed(prompt, row.origin, "the prompt"), row, media)
    if prompt_column and (fault := prompt_fault(prompt, config)):
        raise ConfigError(f"{row.origin}: the prompt in column {'.'.join(prompt_column)!r} {fault}.")
    return Example(
        without_nulls(prompt), answer, columns.values(row), row.origin, pictures, source_name=row.source_name
    )


def parsed(value: Any, origin: str, what: str) -> Any:
    """Messages, if `value` is their JSON. A table's cell holds only text."""
    if not (isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ConfigError(f"{origin}: {what} looks like a list of messages, but is not JSON.") from None


def illustrated(prompt: Any, row: Row, media: list[Column | None]) -> tuple[Any, Pictures | None]:
    """`with_pictures`, for the row's columns of images and videos."""
    try:
        images, videos = (column and (value_of(row, column) or []) for column in media)
        return with_pictures(prompt, images, videos, row.source)
    except ValueError as error:
        raise ConfigError(f"{row.origin}: {error}.") from None


def without_nulls(prompt: str | Messages) -> str | Messages:
    """Parquet gives each message the fields of all, and templates ask whether a field is there."""
    if isinstance(prompt, list) and any(value is None for message in prompt for value in message.values()):
        return [{"content": ""} | {k: v for k, v in message.items() if v is not None} for message in prompt]
    return prompt


def form_fault(value: Any) -> str | None:
    """Why `value` is neither text nor messages, as the end of a sentence."""
    if value is None:
        return "is empty"
    if not isinstance(value, str | list):
        return f"must be text or a list of messages, not {reprlib.repr(value)}"
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
        return f"is the spreadsheet error {value}"
    for number, message in enumerate(as_messages(value), 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str) and _has_content(message)):
            return (
                f"needs text as `role` and `content` of each message, but message {number} is {reprlib.repr(message)}"
            )
        if _SURROGATE.search(text_of(message)):
            return "holds half of a Unicode surrogate pair, which no tokenizer accepts"
    return None


def prompt_fault(prompt: Any, config: DataConfig) -> str | None:
    """What is wrong with a prompt, as the end of a sentence."""
    if fault := form_fault(prompt):
        return fault
    messages = as_messages(prompt)
    if not any(text_of(message).strip() for message in messages):
        return "is empty"
    if messages[-1]["role"].lower() == "assistant" and not config.continue_final_message:
        return (
            "ends with an assistant message, which would show the model the answer. "
            "Remove that message, move its content to an `answer` column, "
            "or set data.continue_final_message=true if the model is to continue it"
        )
    return None


def as_messages(value: str | Messages, role: str = "user") -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(block.get("text", block["type"]) for block in content)


def _has_content(message: dict[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))
