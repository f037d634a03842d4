"""The settings of the policy and its adapter."""

from dataclasses import dataclass
from typing import Any, Literal

from rl_config.fields import setting


@dataclass(kw_only=True)
class LoraConfig:
    rank: int = setting(0, "Rank of the adapter. 0 trains all weights.", at_least=0)
    alpha: float | None = setting(None, "The adapter is scaled by this over the rank. Null: twice the rank.", above=0)
    targets: list[str] = setting([], "Layers to adapt, such as `q_proj`. Empty: the linear ones and the experts.")


@dataclass(kw_only=True)
class ModelConfig:
    path: str | None = setting(None, "A Hugging Face model id, or a folder in that format, or a peft adapter's.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Compute type. `auto` is bfloat16 where the device has it natively. Master weights are always float32."
    )
    trust_remote_code: bool = setting(False, "Allow the Python code that comes with the model to run.")
    lora: LoraConfig = setting(LoraConfig(), "Low-rank adaptation.")
    quantization: Literal["nf4"] | None = setting(
        None, "`nf4` holds the frozen base in 4 bits, under LoRA on one device. It needs the `nf4` extra."
    )
    processor: dict[str, Any] = setting({}, "Settings of the image processor, and under `video` of the video one.")
    revision: str | None = setting(
        None, "For a hub model: a commit, tag or branch. Null: the main branch. A folder has none."
    )
    chat_template: str | None = setting(None, "A file with a chat template to use instead of the model's.")
