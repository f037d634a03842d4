"""The whole config, and the settings of the hardware and the run. The others are in `sections`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rl_config.algorithm import AlgorithmConfig
from rl_config.fields import setting
from rl_config.sections.data import DataConfig
from rl_config.sections.engine import CriticConfig, EngineConfig
from rl_config.sections.model import ModelConfig
from rl_config.sections.reward import RewardConfig
from rl_config.sections.rollout import RolloutConfig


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
    timeout_seconds: float = setting(60.0, "A node, or a link between two, that is silent so long is lost.", above=0)
    wait_seconds: float = setting(600.0, "How long a restart waits for a lost node or link to be back.", at_least=0)


@dataclass(kw_only=True)
class TrainerConfig:
    output_dir: str | None = setting(None, "The run folder. Null: `runs/NAME`, named after the config file.")
    steps: int = setting(100, "Training steps in the whole run.", at_least=1)
    prompts_per_step: int = setting(8, "Prompts sampled in each step.", at_least=1)
    seed: int = setting(0, "Decides the order of the data and every sample.", at_least=0)
    eval_every: int = setting(
        0, "Steps between validations. 0: only first and last; with `keep_best`, ten times in the run.", at_least=0
    )
    eval_temperature: float = setting(0.0, "Sampling temperature in validation. 0 is greedy.", at_least=0)
    save_every: int = setting(0, "Steps between checkpoints. 0: only by time, and after the last.", at_least=0)
    save_every_minutes: float = setting(20.0, "Also save when this long has passed without. 0: never.", at_least=0)
    keep_checkpoints: int = setting(
        2, "How many of the newest checkpoints are kept. A resume keeps the number.", at_least=1
    )
    keep_best: str | None = setting(
        None, "A validation metric, such as `val/reward`. Its best checkpoint is kept, also after a resume."
    )
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = setting(
        [], "Where metrics go besides the run folder: any of `tensorboard`, `wandb` and `mlflow`."
    )
    max_restarts: int = setting(
        2, "Restarts from the last checkpoint after a worker, node or link is lost.", at_least=0
    )
    mode: Literal["full", "rollout_only", "train_only"] = setting(
        "full", "`rollout_only` samples, scores and saves its batches. `train_only` trains on `trainer.replay`."
    )
    replay: str | None = setting(None, "For `train_only`: the folder of a `rollout_only` run.")
    resume_from: str | None = setting(
        None, "Another run's folder, or one of its checkpoints, to go on from under these settings. It is only read."
    )


class _Loaded:
    """Remembers which keys were given. They are kept in a slot, so that they are no setting and aren't compared."""

    __slots__ = ("_given",)
    _given: frozenset[str]

    def note_given(self, keys: Iterable[str]) -> None:
        self._given = frozenset(keys)

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that the file, the mapping or an override named, even if with their defaults."""
        return getattr(self, "_given", frozenset())


@dataclass(kw_only=True)
class Config(_Loaded):
    model: ModelConfig = setting(ModelConfig(), "The policy.")
    data: DataConfig = setting(DataConfig(), "The prompts.")
    reward: RewardConfig = setting(RewardConfig(), "How samples are scored.")
    rollout: RolloutConfig = setting(RolloutConfig(), "How samples are drawn.")
    algorithm: AlgorithmConfig = setting(AlgorithmConfig(), "How rewards become a loss.")
    actor: EngineConfig = setting(EngineConfig(), "How the policy is trained.")
    critic: CriticConfig = setting(CriticConfig(), "PPO's value model. Each setting defaults to the policy's.")
    cluster: ClusterConfig = setting(ClusterConfig(), "The hardware.")
    trainer: TrainerConfig = setting(TrainerConfig(), "The run.")
