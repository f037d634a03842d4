"""The settings of the `megatron` backend."""

from dataclasses import dataclass
from typing import Literal

from rl_config.fields import setting


@dataclass(kw_only=True)
class MegatronOptions:
    """`actor.options` of the `megatron` backend."""

    input_format: Literal["thd", "bshd"] = setting(
        "thd", "`thd` packs a micro-batch into one row. `bshd` pads each sequence to the longest."
    )
    virtual_pipeline: int = setting(
        1, "Runs of layers on each pipeline device. Above 1 the schedule is interleaved.", at_least=1
    )
    gradient_checkpointing: bool | None = setting(
        None, "Recompute each layer in the backward pass. Null: only where a micro-batch wouldn't fit otherwise."
    )
    compile: bool | None = setting(
        None, "Compile the attention, head and loss. Null: on a GPU, for a model of 20M parameters or more."
    )
    head_chunk_tokens: int | None = setting(
        None, "Tokens whose logits exist at one time. Null: chosen from the vocabulary's size.", at_least=1
    )
    transformer_engine: bool = setting(
        True, "Use Transformer Engine's layers on a GPU, if it is installed and there is no LoRA."
    )
