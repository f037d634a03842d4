"""Finds the prompt and the answer in each row."""

import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_config.support.host import usable_cpus
from rl_trainer.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, fold
from rl_trainer.data.pictures import Messages, Pictures, with_pictures
from rl_trainer.data.rows import Row

Column = tuple[str, ...]
"""A column's name, and the fields within it."""

_ABSENT = object()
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

    @property
    def source(self) -> str | None:
        """The row's `data_source`."""
        source = self.row.get("data_source")
        return None if source is None else str(source) or None


def to_examples(rows: Iterable[Row], config: DataConfig, *, prompt_required: bool = True) -> list[Example]:
    """One example for each row. Without `prompt_required`, a source that has no prompt column gets "" as prompt."""
    rows = list(rows)
    sources: dict[str, list[Row]] = {}
    for row in rows:
        sources.setdefault(row.source, []).append(row)
    columns = {source: _choose_columns(group, config, prompt_required) for source, group in sources.items()}
    examples = [_example(row, config, *columns[row.source]) for row in rows]
    pool, places = ThreadPoolExecutor(usable_cpus()), [at for at, example in enumerate(examples) if example.pictures]
    try:
        for at, example in zip(places, pool.map(_examined, [examples[at] for at in places]), strict=True):
            examples[at] = example
    finally:
        pool.shutdown(cancel_futures=True)
    return examples


def _examined(example: Example) -> Example:
    assert example.pictures
    shapes, checksum = example.pictures.examine(example.origin)
    # A run knows its data by the rows, in which a path says nothing of its file.
    return replace(example, shapes=shapes, row=example.row | {"pictures_checksum": checksum})


def _choose_columns(
    rows: list[Row], config: DataConfig, prompt_required: bool
) -> tuple[Column | None, Column | None, list[Column | None], dict[str, str]]:
    """The prompt, answer, image and video columns of one source, and the folded name of each column that needs one."""
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    source, has = rows[0].source or rows[0].origin, f"Its columns are: {', '.join(map(str, names))}."
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(fold(name), []).append(name)

    def find(key: str) -> Column | None:
        for name, *fields in ([key], key.split(".")):
            found = [name] if name in names else spellings.get(fold(name), [])
            if len(found) > 1:
                raise ConfigError(f"{source} has both {found[0]!r} and {found[1]!r}. Rename one of them.")
            if found and any(_get(row, (found[0], *fields)) is not _ABSENT for row in rows):
                return found[0], *fields
        return None

    def detect(candidates: Sequence[str], taken: Column | None) -> Column | None:
        found = (column for column in map(find, candidates) if column and column != taken)
        return next((column for column in found if any(_value(row, column) is not None for row in rows)), None)

    answer = find(config.answer_key) if config.answer_key else None
    if config.answer_key and not answer:
        raise ConfigError(f"{source} has no column {config.answer_key!r}, which data.answer_key names. {has}")
    prompt = find(config.prompt_key) if config.prompt_key else detect(PROMPT_COLUMNS, answer)
    answer = answer or detect(ANSWER_COLUMNS, prompt)
    if not prompt and prompt_required:
        if config.prompt_key:
            raise ConfigError(f"{source} has no column {config.prompt_key!r}, which data.prompt_key names. {has}")
        raise ConfigError(f"Found no prompt in {source}. {has} Name the right one with data.prompt_key.")
    if prompt and not config.prompt_key and fold(prompt[0]) == "instruction":
        rest = detect(["input"], answer)
        if rest and any(_value(row, rest) for row in rows):
            raise ConfigError(
                f"{source} has both {prompt[0]!r} and {rest[0]!r}, and either alone may be half a prompt. "
                "Join them into one column, or choose one with data.prompt_key."
            )
    pictures = []
    for kind, key in ("image", config.image_key), ("video", config.video_key):
        pictures.append(find(key) if key else detect([f"{kind}s", kind] if key is None else [], prompt))
        if key and not pictures[-1]:
            raise ConfigError(f"{source} has no column {key!r}, which data.{kind}_key names. {has}")
    folded = {own[0]: name for name, own in spellings.items() if len(own) == 1 and own[0] != name}
    return prompt, answer, pictures, folded


def _get(row: Row, column: Column) -> Any:
    value: Any = row.values
    for name in column:
        if value is not None:
            value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _value(row: Row, column: Column) -> Any:
    return None if (value := _get(row, column)) is _ABSENT else value


def _example(
    row: Row,
    config: DataConfig,
    prompt_column: Column | None,
    answer_column: Column | None,
    media: list[Column | None],
    folded: dict[str, str],
) -> Example:
    prompt, answer = _get(row, prompt_column) if prompt_column else "", answer_column and _get(row, answer_column)
    if prompt is _ABSENT or answer is _ABSENT:
        name = ".".join((prompt_column if prompt is _ABSENT else answer_column) or ())
        raise ConfigError(f"{row.origin}: this row lacks the column {name!r}, which other rows have.")
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.fullmatch(prompt):  # A table's cell holds only text.
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            raise ConfigError(f"{row.origin}: the prompt looks like a list of messages, but is not JSON.") from None
    try:
        images, videos = (column and (_value(row, column) or []) for column in media)
        prompt, pictures = with_pictures(prompt, images, videos, row.source)
    except ValueError as error:
        raise ConfigError(f"{row.origin}: {error}.") from None
    if prompt_column and (fault := _fault(prompt, config)):
        raise ConfigError(f"{row.origin}: the prompt in column {'.'.join(prompt_column)!r} {fault}.")
    if isinstance(prompt, list) and any(value is None for message in prompt for value in message.values()):
        # Parquet gives each message the fields of all, and templates ask whether a field is there.
        prompt = [{"content": ""} | {k: v for k, v in message.items() if v is not None} for message in prompt]
    values = row.values | {folded[k]: v for k, v in row.values.items() if k in folded} if folded else row.values
    return Example(prompt, answer, values, row.origin, pictures)


def _fault(prompt: Any, config: DataConfig) -> str | None:
    """What is wrong with a prompt, as the end of a sentence."""
    if prompt is None:
        return "is empty"
    if not isinstance(prompt, str | list):
        return f"must be text or a list of messages, not {reprlib.repr(prompt)}"
    if isinstance(prompt, str) and _SPREADSHEET_ERROR.fullmatch(prompt):
        return f"is the spreadsheet error {prompt}"
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str) and _has_content(message)):
            return (
                f"needs text as `role` and `content` of each message, but message {number} is {reprlib.repr(message)}"
            )
        if _SURROGATE.search(_text(message)):
            return "holds half of a Unicode surrogate pair, which no tokenizer accepts"
    if not any(_text(message).strip() for message in messages):
        return "is empty"
    if messages[-1]["role"].lower() == "assistant" and not config.continue_final_message:
        return (
            "ends with an assistant message, which would show the model the answer. "
            "Remove that message, move its content to an `answer` column, "
            "or set data.continue_final_message=true if the model is to continue it"
        )
    return None


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(block.get("text", block["type"]) for block in content)


def _has_content(message: dict[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))
