"""The settings of the training engines: `actor` and `critic`."""

from dataclasses import dataclass
from typing import Any, Literal

from rl_config.fields import setting
from rl_config.sections.parallel import ParallelConfig


@dataclass(kw_only=True)
class OptimizerConfig:
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay.", at_least=0)
    beta1: float = setting(0.9, "Decay of the gradient's running mean.", at_least=0, below=1)
    beta2: float = setting(0.999, "Decay of the squared gradient's running mean.", at_least=0, below=1)
    eps: float = setting(1e-8, "Added to AdamW's denominator.", above=0)
    max_grad_norm: float | None = setting(1.0, "The gradient is scaled down to this norm. Null: never.", above=0)
    warmup_steps: int = setting(0, "Training steps over which the rate rises to `lr`.", at_least=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "How the rate falls after the warm-up.")
    min_lr_ratio: float = setting(0.1, "A falling rate's last value, as a share of `lr`.", at_least=0, at_most=1)


@dataclass(kw_only=True)
class FsdpOptions:
    """`actor.options` of the `fsdp` backend."""

    gradient_checkpointing: bool | None = setting(
        None, "Recompute each layer in the backward pass. Null: only for a micro-batch that wouldn't fit otherwise."
    )
    compile: bool | None = setting(
        None, "Compile the layers, attention, head and loss. Null: on a GPU, for a model of 20M parameters or more."
    )
    head_chunk_tokens: int | None = setting(
        None, "Tokens whose logits exist at one time. Null: chosen from the vocabulary's size.", at_least=1
    )
    shard_devices: int | None = setting(
        None, "Hybrid sharding: devices over which one copy of the model is sharded. Null: all.", at_least=1
    )


@dataclass(kw_only=True)
class EngineConfig:
    backend: str = setting("fsdp", "The engine: `fsdp`, `megatron`, `veomni`, or one that a package registers.")
    devices: int = setting(1, "Devices for training.", at_least=1)
    max_tokens_per_micro_batch: int | None = setting(
        None, "Tokens in one pass, a shared prompt counted once. Null: chosen from total memory.", at_least=1
    )
    micro_batch_size: int | None = setting(
        None, "Sequences in one pass over all devices, instead of the token budget.", at_least=1
    )
    parallel: ParallelConfig = setting(ParallelConfig(), "Layout of the model on the devices.")
    offload_weights: bool = setting(False, "Keep the weights in host memory while other roles use the device.")
    offload_optimizer: bool | Literal["always"] = setting(
        False,
        "Keep the optimizer's state in host memory between its steps. `always` keeps it there throughout, with the "
        "master weights, and updates them there.",
    )
    options: dict[str, Any] = setting({}, "The backend's own settings.")
    optimizer: OptimizerConfig = setting(OptimizerConfig(), "The optimizer and its rate schedule.")


@dataclass(kw_only=True)
class CriticConfig:
    """Only what differs from the policy. `critic_settings` fills in the rest."""

    warmup_steps: int = setting(0, "Steps at the start that update only the critic.", at_least=0)
    model: dict[str, Any] = setting({}, "Keys of `model` that differ for the critic.")
    backend: str | None = setting(None, "Null: the actor's. Another one inherits no `parallel` and no `options`.")
    devices: int | None = setting(None, "Always the actor's devices.", at_least=1)
    max_tokens_per_micro_batch: int | None = setting(None, "Null: as for the actor.", at_least=1)
    micro_batch_size: int | None = setting(None, "Null: as for the actor.", at_least=1)
    parallel: dict[str, Any] = setting({}, "Keys of `actor.parallel` that differ.")
    offload_weights: bool | None = setting(None, "Null: as for the actor.")
    offload_optimizer: bool | Literal["always"] | None = setting(None, "Null: as for the actor.")
    options: dict[str, Any] = setting({}, "Keys of `actor.options` that differ.")
    optimizer: dict[str, Any] = setting({}, "Keys of `actor.optimizer` that differ.")
