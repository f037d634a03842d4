"""Every setting, with its type, default and meaning."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from rl_config.fields import setting


@dataclass(kw_only=True)
class LoraConfig:
    rank: int = setting(0, "Rank of the adapter. 0 trains all weights.", at_least=0)


@dataclass(kw_only=True)
class ModelConfig:
    path: str | None = setting(None, "A Hugging Face model id, or a folder in that format.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Compute type. `auto` is bfloat16 where the device has it natively. Master weights are always float32."
    )
    trust_remote_code: bool = setting(False, "Allow the Python code that comes with the model to run.")
    lora: LoraConfig = setting(LoraConfig(), "Low-rank adaptation.")


@dataclass(kw_only=True)
class DataConfig:
    train: list[str] = setting([], "Training data: JSONL, JSON, Parquet or CSV files, or `owner/name[:subset]:split`.")
    val: list[str] = setting([], "Validation data, in the same forms as `data.train`.")
    prompt_key: str | None = setting(None, "The column that holds the prompt, as text or messages. Null: detected.")
    answer_key: str | None = setting(None, "The column that holds the answer. Null: detected.")
    system_prompt: str | None = setting(None, "A system message for each prompt that has none.")
    max_prompt_tokens: int = setting(1024, "Longer prompts, template included, are dropped and counted.", at_least=1)
    shuffle: bool = setting(True, "Visit the training rows in a new seeded order in each epoch.")
    chat_template: bool | Literal["auto"] = setting(
        "auto",
        "`auto`: a text prompt becomes a user message if the tokenizer has a template. "
        "`true`: the same, and a template is required. `false`: text is used as it is.",
    )


@dataclass(kw_only=True)
class RewardFunctionConfig:
    name: str = setting(MISSING, "A built-in grader, `file.py:function` or `package.module:function`.")
    weight: float = setting(1.0, "Its weight in the sum that is the reward.")
    kwargs: dict[str, Any] = setting({}, "Further keyword arguments for each call.")


@dataclass(kw_only=True)
class RewardConfig:
    functions: list[RewardFunctionConfig] = setting([], "Reward functions: names, or `{name, weight, kwargs}`.")
    models: list[dict[str, Any]] = setting([], "Reward models.")
    timeout_seconds: float = setting(30.0, "Time limit of one call. Waiting for a worker doesn't count.", above=0)
    workers: int | None = setting(None, "Worker processes. Null: one for each usable CPU, 8 at most.", at_least=1)


@dataclass(kw_only=True)
class ParallelConfig:
    tensor: int = setting(1, "Devices over which each layer is split.", at_least=1)
    pipeline: int = setting(1, "Stages into which the layers are divided.", at_least=1)
    data: int = setting(1, "Data-parallel copies within one serving replica.", at_least=1)
    sequence: int = setting(1, "Devices over which each sequence is split.", at_least=1)
    expert: int = setting(1, "Devices over which the experts are divided.", at_least=1)


@dataclass(kw_only=True)
class LocalSamplerOptions:
    """`rollout.options` of the `local` backend."""

    max_sequences: int = setting(256, "The most samples that are decoded at once.", at_least=1)


@dataclass(kw_only=True)
class RolloutConfig:
    backend: Literal["auto", "local", "external"] = setting(
        "auto", "The sampler. `auto` is `local`. `external` servers can be planned for, but not yet sampled from."
    )
    samples_per_prompt: int = setting(8, "Samples drawn for each prompt; together they are a group.", at_least=1)
    max_new_tokens: int = setting(256, "A sample that reaches this length is cut off and flagged.", at_least=1)
    temperature: float = setting(1.0, "Sampling temperature; the trainer's log-probs use it too.", above=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this much mass.", above=0, at_most=1)
    top_k: int = setting(0, "Sample among this many of the likeliest tokens. 0: all.", at_least=0)
    devices: int | None = setting(None, "Devices for sampling. Null or 0: as many as the actor has.", at_least=0)
    parallel: ParallelConfig = setting(ParallelConfig(), "Layout of one replica.")
    memory_fraction: float | None = setting(
        None,
        "Share of the device's total memory for the sampler's cache. Null: half of what weights and training leave.",
        above=0,
        at_most=1,
    )
    options: dict[str, Any] = setting({}, "The backend's own settings.")
    urls: list[str] = setting([], "Addresses of external servers.")
    tools: list[str] = setting([], "Functions that the model may call.")
    max_turns: int = setting(8, "The most turns in an episode with tools.", at_least=1)


Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


@dataclass(kw_only=True)
class AlgorithmConfig:
    name: Literal["grpo", "ppo"] = setting("grpo", "`grpo` compares a prompt's samples. `ppo` trains a critic.")
    updates_per_step: int = setting(1, "Optimizer updates in a step, each on its own share of the prompts.", at_least=1)
    kl_coef: float = setting(0.0, "Weight of the KL to the initial model. 0 loads no reference.", at_least=0)
    kl_in: Literal["loss", "reward"] = setting("loss", "Where the KL enters: the loss, or each token's reward.")
    kl_target: float | None = setting(
        None, "With `kl_in=reward`: the KL for each token toward which the weight adapts. Null: it is fixed.", above=0
    )
    kl_horizon: int = setting(10000, "Samples over which an adaptive weight changes by at most a fifth.", at_least=1)
    gamma: float = setting(1.0, "PPO's discount for each policy token.", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "PPO's GAE: 0 trusts the critic, and 1 the rewards.", at_least=0, at_most=1)
    whiten_advantages: bool = setting(True, "PPO: scale a step's advantages to mean 0 and variance 1.")
    value_clip: float | None = setting(0.5, "PPO: how far a value gains by moving in a step. Null: no limit.", above=0)
    clip_low: float = setting(0.2, "The probability ratio is clipped below 1 minus this.", at_least=0, at_most=1)
    clip_high: float = setting(0.2, "The probability ratio is clipped above 1 plus this.", at_least=0)
    dual_clip: float | None = setting(3.0, "Cap on the ratio where the advantage is negative. Null: none.", above=1)
    aggregation: Aggregation = setting("token-mean", "How the tokens' losses are averaged over an update.")
    max_staleness: int = setting(0, "Steps that sampling may run ahead of training.", at_least=0)
    teacher: str | None = setting(None, "A model to distil from.")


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
    offload_optimizer: bool = setting(False, "Keep the optimizer's state in host memory between its steps.")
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
    offload_optimizer: bool | None = setting(None, "Null: as for the actor.")
    options: dict[str, Any] = setting({}, "Keys of `actor.options` that differ.")
    optimizer: dict[str, Any] = setting({}, "Keys of `actor.optimizer` that differ.")


@dataclass(kw_only=True)
class ClusterConfig:
    executor: Literal["auto", "inline", "ray"] = setting(
        "auto", "Where workers run. `auto` is `inline`, in this process, for one device and no `cluster.address`."
    )
    address: str | None = setting(None, "A Ray cluster to join: `host:port`, or `auto` on one of its nodes.")
    devices_per_node: int | None = setting(
        None, "Devices to use on each node. Null: a node's GPUs, or on CPUs as many as are needed.", at_least=1
    )
    colocate: bool = setting(True, "Sampling and training take turns on the same devices.")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "The kind of device. `auto` is CUDA where there is one.")
    device_memory_gib: float | None = setting(None, "Memory of one device, for chosen sizes. Null: measured.", above=0)


@dataclass(kw_only=True)
class TrainerConfig:
    output_dir: str | None = setting(None, "The run folder. Null: `runs/NAME`, named after the config file.")
    steps: int = setting(100, "Training steps in the whole run.", at_least=1)
    prompts_per_step: int = setting(8, "Prompts sampled in each step.", at_least=1)
    seed: int = setting(0, "Decides the order of the data and every sample.", at_least=0)
    eval_every: int = setting(0, "Steps between validations. 0: only before the first and after the last.", at_least=0)
    eval_temperature: float = setting(0.0, "Sampling temperature in validation. 0 is greedy.", at_least=0)
    save_every: int = setting(0, "Steps between checkpoints. 0: only by time, and after the last.", at_least=0)
    save_every_minutes: float = setting(20.0, "Also save when this long has passed without. 0: never.", at_least=0)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints are kept.", at_least=1)
    mode: Literal["full", "rollout_only", "train_only"] = setting(
        "full", "`rollout_only` samples, scores and saves its batches. `train_only` trains on `trainer.replay`."
    )
    replay: str | None = setting(None, "For `train_only`: the folder of a `rollout_only` run.")


@dataclass(kw_only=True)
class Config:
    model: ModelConfig = setting(ModelConfig(), "The policy.")
    data: DataConfig = setting(DataConfig(), "The prompts.")
    reward: RewardConfig = setting(RewardConfig(), "How samples are scored.")
    rollout: RolloutConfig = setting(RolloutConfig(), "How samples are drawn.")
    algorithm: AlgorithmConfig = setting(AlgorithmConfig(), "How rewards become a loss.")
    actor: EngineConfig = setting(EngineConfig(), "How the policy is trained.")
    critic: CriticConfig = setting(CriticConfig(), "PPO's value model. Each setting defaults to the policy's.")
    cluster: ClusterConfig = setting(ClusterConfig(), "The hardware.")
    trainer: TrainerConfig = setting(TrainerConfig(), "The run.")
