"""The settings of `data`."""

from dataclasses import dataclass
from typing import Any, Literal

from rl_config.fields import setting


@dataclass(kw_only=True)
class DataConfig:
    train: list[str] = setting([], "Training data: JSONL, JSON, Parquet, CSV or Excel files, or hub data sets.")
    val: list[str] = setting([], "Validation data, in the same forms as `data.train`.")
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
    chat_template: bool | Literal["auto"] = setting(
        "auto",
        "`auto`: a text prompt becomes a user message if the tokenizer has a template. "
        "`true`: the same, and a template is required. `false`: text is used as it is.",
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Arguments for the template, such as `enable_thinking`. A column of this name wins for its row."
    )
    continue_final_message: bool = setting(False, "A prompt's last assistant message is the start of the response.")
