"""Finds the prompt and the answer in each row."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_config import ConfigError, DataConfig
from rl_trainer.data.rows import Row

Messages = list[dict[str, Any]]

_PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "input", "query", "text")
_ANSWER_COLUMNS = ("answer", "ground_truth", "final_answer", "expected_answer", "solution", "label", "target")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Example:
    prompt: str | Messages
    """As the row has it."""
    answer: Any
    """None where the source has no answer column."""
    row: dict[str, Any]
    origin: str


def to_examples(rows: Iterable[Row], config: DataConfig, *, prompt_required: bool = True) -> list[Example]:
    """One example for each row. Without `prompt_required`, a source that has no prompt column gets "" as prompt."""
    rows = list(rows)
    sources: dict[str, list[Row]] = {}
    for row in rows:
        sources.setdefault(row.source, []).append(row)
    columns = {source: _choose_columns(group, config, prompt_required) for source, group in sources.items()}
    return [_example(row, *columns[row.source]) for row in rows]


def _choose_columns(rows: list[Row], config: DataConfig, prompt_required: bool) -> tuple[str | None, str | None]:
    """The prompt and answer columns of one source."""
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    source, has = rows[0].source or rows[0].origin, f"Its columns are: {', '.join(map(str, names))}."

    def detect(candidates: Sequence[str], taken: str | None) -> str | None:
        matches = (name for wanted in candidates for name in names if str(name).lower() == wanted and name != taken)
        return next((name for name in matches if any(row.values.get(name) is not None for row in rows)), None)

    prompt = config.prompt_key or detect(_PROMPT_COLUMNS, config.answer_key)
    answer = config.answer_key or detect(_ANSWER_COLUMNS, prompt)
    if answer and answer not in names:
        raise ConfigError(f"{source} has no column {answer!r}, which data.answer_key names. {has}")
    if prompt is None or prompt not in names:
        if not prompt_required:
            return None, answer
        if prompt:
            raise ConfigError(f"{source} has no column {prompt!r}, which data.prompt_key names. {has}")
        raise ConfigError(f"Found no prompt in {source}. {has} Name the right one with data.prompt_key.")
    if not config.prompt_key and prompt.lower() == "instruction":
        rest = detect(["input"], answer)
        if rest and any(row.values.get(rest) for row in rows):
            raise ConfigError(
                f"{source} has both {prompt!r} and {rest!r}, and either alone may be half a prompt. "
                "Join them into one column, or choose one with data.prompt_key."
            )
    return prompt, answer


def _example(row: Row, prompt_column: str | None, answer_column: str | None) -> Example:
    for column in (prompt_column, answer_column):
        if column and column not in row.values:
            raise ConfigError(f"{row.origin}: this row lacks the column {column!r}, which other rows have.")
    prompt = row.values[prompt_column] if prompt_column else ""
    if prompt_column and (fault := _fault(prompt)):
        raise ConfigError(f"{row.origin}: the prompt in column {prompt_column!r} {fault}.")
    return Example(prompt, row.values[answer_column] if answer_column else None, row.values, row.origin)


def _fault(prompt: Any) -> str | None:
    """What is wrong with a prompt, as the end of a sentence."""
    if prompt is None:
        return "is empty"
    if not isinstance(prompt, str | list):
        return f"must be text or a list of messages, not {reprlib.repr(prompt)}"
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))):
            return (
                f"needs text as `role` and `content` of each message, but message {number} is {reprlib.repr(message)}"
            )
        if _SURROGATE.search(message["content"]):
            return "holds half of a Unicode surrogate pair, which no tokenizer accepts"
    if not any(message["content"].strip() for message in messages):
        return "is empty"
    if messages[-1]["role"].lower() == "assistant":
        return (
            "ends with an assistant message, which would show the model the answer. "
            "Remove that message, or move its content to an `answer` column"
        )
    return None
