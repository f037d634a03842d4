"""Every setting, with its type, default and meaning."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from rl_config.algorithm import AlgorithmConfig
from rl_config.fields import setting


@dataclass(kw_only=True)
class LoraConfig:
    rank: int = setting(0, "Rank of the adapter. 0 trains all weights.", at_least=0)
    alpha: float | None = setting(None, "The adapter is scaled by this over the rank. Null: twice the rank.", above=0)
    targets: list[str] = setting([], "Layers to adapt, such as `q_proj`. Empty: each linear one but the output layer.")


@dataclass(kw_only=True)
class ModelConfig:
    path: str | None = setting(None, "A Hugging Face model id, or a folder in that format.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Compute type. `auto` is bfloat16 where the device has it natively. Master weights are always float32."
    )
    trust_remote_code: bool = setting(False, "Allow the Python code that comes with the model to run.")
    lora: LoraConfig = setting(LoraConfig(), "Low-rank adaptation.")
    processor: dict[str, Any] = setting({}, "Settings of the image processor, and under `video` of the video one.")


@dataclass(kw_only=True)
class DataConfig:
    train: list[str] = setting([], "Training data: JSONL, JSON, Parquet, CSV or Excel files, or hub data sets.")
    val: list[str] = setting([], "Validation data, in the same forms as `data.train`.")
    prompt_key: str | None = setting(None, "The column that holds the prompt, as text or messages. Null: detected.")
    answer_key: str | None = setting(None, "The answer's column, or `column.field`. Null: detected.")
    image_key: str | None = setting(None, "The column of a row's images. Null: `images` or `image`. Empty: none.")
    video_key: str | None = setting(None, "The column of a row's videos. Null: `videos` or `video`. Empty: none.")
    system_prompt: str | None = setting(None, "A system message for each prompt that has none.")
    max_prompt_tokens: int = setting(1024, "Longer prompts, template included, are dropped and counted.", at_least=1)
    shuffle: bool = setting(True, "Visit the training rows in a new seeded order in each epoch.")
    chat_template: bool | Literal["auto"] = setting(
        "auto",
        "`auto`: a text prompt becomes a user message if the tokenizer has a template. "
        "`true`: the same, and a template is required. `false`: text is used as it is.",
    )


@dataclass(kw_only=True)
class ParallelConfig:
    tensor: int = setting(1, "Devices over which each layer is split.", at_least=1)
    pipeline: int = setting(1, "Stages into which the layers are divided.", at_least=1)
    data: int = setting(1, "Data-parallel copies within one serving replica.", at_least=1)
    sequence: int = setting(1, "Devices over which each sequence is split.", at_least=1)
    expert: int = setting(1, "Devices over which the experts are divided.", at_least=1)


@dataclass(kw_only=True)
class RewardFunctionConfig:
    name: str = setting(MISSING, "A built-in grader, `file.py:function` or `package.module:function`.")
    weight: float = setting(1.0, "Its weight in the sum that is the reward.")
    kwargs: dict[str, Any] = setting({}, "Further keyword arguments for each call.")


@dataclass(kw_only=True)
class JudgeConfig:
    prompt: str | None = setting(
        None, "Makes it a judge: the question, with `{prompt}`, `{completion}`, `{answer}` or a `{column}`."
    )
    pattern: str | None = setting(None, "A regular expression whose last match is the verdict. Null: the last number.")
    scores: dict[str, float] = setting({}, "The score of each verdict that is a word, such as `{good: 1, bad: 0}`.")
    max_new_tokens: int = setting(256, "The longest reply.", at_least=1)


@dataclass(kw_only=True)
class RewardModelConfig:
    path: str = setting(MISSING, "A sequence classifier, or for a judge a language model: an id or a folder.")
    weight: float = setting(1.0, "Its weight in the sum that is the reward.")
    label: int | str | None = setting(None, "For a classifier with several labels: the one whose log-odds count.")
    judge: JudgeConfig = setting(JudgeConfig(), "Has the model write a verdict.")
    backend: Literal["auto", "local", "vllm"] = setting(
        "auto", "What serves it. `auto` is `local`, which is transformers, unless a replica has several devices."
    )
    devices: int | None = setting(None, "Devices of its own. Null or 0: it takes turns on the actor's.", at_least=0)
    parallel: ParallelConfig = setting(ParallelConfig(), "Layout of one replica.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", "Compute type. `auto`: that of `model.dtype`.")
    trust_remote_code: bool = setting(False, "Allow the Python code that comes with the model to run.")
    options: dict[str, Any] = setting({}, "The backend's own settings.")


@dataclass(kw_only=True)
class RewardServiceConfig:
    url: str = setting(MISSING, "Where each sample is posted; for a judge, the base URL of an OpenAI-compatible API.")
    weight: float = setting(1.0, "Its weight in the sum that is the reward.")
    judge: JudgeConfig = setting(JudgeConfig(), "Has the service's model write a verdict.")
    model: str | None = setting(None, "For a judge: the model to ask for. Null: the only one that the server lists.")
    api_key_env: str | None = setting(None, "The name of the environment variable that holds its key.")
    concurrency: int = setting(16, "The most requests at one time.", at_least=1)
    retries: int = setting(5, "Further tries after a time-out, a 429 or a server's error.", at_least=0)


@dataclass(kw_only=True)
class RewardConfig:
    functions: list[RewardFunctionConfig] = setting([], "Reward functions: names, or `{name, weight, kwargs}`.")
    models: list[RewardModelConfig] = setting([], "Reward models and judges that the run serves itself.")
    services: list[RewardServiceConfig] = setting([], "Rewards and judges behind a URL.")
    timeout_seconds: float = setting(30.0, "Time limit of one call. Waiting for a worker doesn't count.", above=0)
    workers: int | None = setting(None, "Worker processes. Null: one for each usable CPU, 8 at most.", at_least=1)


@dataclass(kw_only=True)
class LocalSamplerOptions:
    """`rollout.options` of the `local` backend."""

    max_sequences: int = setting(256, "The most samples that are decoded at once.", at_least=1)


@dataclass(kw_only=True)
class RolloutConfig:
    backend: Literal["auto", "local", "vllm", "external"] = setting(
        "auto", "The sampler. `auto` is `vllm` on CUDA if it is installed, or for replicas of several devices."
    )
    samples_per_prompt: int = setting(8, "Samples drawn for each prompt; together they are a group.", at_least=1)
    max_new_tokens: int = setting(256, "Longer responses, all turns counted, are cut and flagged.", at_least=1)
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
    api_key_env: str | None = setting(None, "The name of the environment variable that holds those servers' key.")
    timeout_seconds: float = setting(600.0, "A replica with requests that does nothing for so long is stuck.", above=0)
    max_restarts: int = setting(3, "Restarts of a dead or stuck replica, within one step.", at_least=0)
    tools: list[str] = setting([], "What the model may call: `file.py:function`, a whole `file.py`, or a tool config.")
    environment: str | None = setting(None, "`file.py:Class` with `reset`, and `step` or methods that are tools.")
    agent: str | None = setting(None, "`file.py:function` that runs an episode against an OpenAI-compatible URL.")
    max_turns: int = setting(8, "The most turns of the model in one episode.", at_least=1)
    tool_timeout_seconds: float = setting(60.0, "Time limit of a tool call, or an agent's between turns.", above=0)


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
    keep_best: str | None = setting(None, "A validation metric, such as `val/reward`. Its highest checkpoint is kept.")
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = setting(
        [], "Where metrics go besides the run folder: any of `tensorboard`, `wandb` and `mlflow`."
    )
    max_restarts: int = setting(2, "Restarts from the last checkpoint after a training worker dies.", at_least=0)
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
