"""The settings of `data`."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from rl_config.fields import setting


@dataclass(kw_only=True)
class SourceConfig:
    path: str | list[str] = setting(MISSING, "The source's file or data set, or several.")
    name: str | None = setting(None, "Its name in metrics and in a reward's `sources`. Null: that of its file.")
    weight: float | None = setting(
        None,
        "Its share of the training prompts, relative to the others. Null: 1, or if all are null its number of rows.",
        at_least=0,
    )
    prompt_key: str | None = setting(None, "Its own `data.prompt_key`.")
    answer_key: str | None = setting(None, "Its own `data.answer_key`.")
    system_prompt: str | None = setting(None, "Its own `data.system_prompt`. Empty: none.")
    tools: list[str] = setting([], "Its own tools. With any of these three keys, it has none of those of `rollout`.")
    environment: str | None = setting(None, "Its own environment, in the form of `rollout.environment`.")
    agent: str | None = setting(None, "Its own agent, in the form of `rollout.agent`.")


@dataclass(kw_only=True)
class DataConfig:
    train: list[str | SourceConfig] = setting(
        [], "Training data: JSONL, JSON, Parquet, CSV or Excel files, hub data sets, or `{path, name, weight}`."
    )
    val: list[str | SourceConfig] = setting([], "Validation data, in the same forms as `data.train`.")
    encoding: str | None = setting(None, "The encoding of text files that aren't Unicode, such as `cp1250`.")
    prompt_key: str | None = setting(None, "The column that holds the prompt, as text or messages. Null: detected.")
    answer_key: str | None = setting(
        None, "The answer's column, or `column.field`; for SFT, the completion's. Null: detected."
    )
    image_key: str | None = setting(None, "The column of a row's images. Null: `images` or `image`. Empty: none.")
    video_key: str | None = setting(None, "The column of a row's videos. Null: `videos` or `video`. Empty: none.")
    system_prompt: str | None = setting(None, "A system message for each prompt that has none.")
    max_prompt_tokens: int = setting(1024, "Longer prompts, template included, are dropped and counted.", at_least=1)
    max_tokens: int = setting(4096, "For SFT and DPO: longer rows are dropped and counted.", at_least=2)
    shuffle: bool = setting(True, "Visit the training rows in a new seeded order in each epoch.")
    curriculum: str | None = setting(
        None, "What chooses each step's prompts: `adaptive`, or `file.py:Class`. Null: each row once in each epoch."
    )
    curriculum_kwargs: dict[str, Any] = setting({}, "Arguments for the curriculum, such as `explore` for `adaptive`.")
    chat_template: bool | Literal["auto"] = setting(
        "auto",
        "`auto`: a text prompt becomes a user message if the tokenizer has a template. "
        "`true`: the same, and a template is required. `false`: text is used as it is.",
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Arguments for the template, such as `enable_thinking`. A column of this name wins for its row."
    )
    continue_final_message: bool = setting(False, "A prompt's last assistant message is the start of the response.")
