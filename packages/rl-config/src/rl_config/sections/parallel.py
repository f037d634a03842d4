"""The settings of a model's layout on devices."""

from dataclasses import dataclass

from rl_config.fields import setting


@dataclass(kw_only=True)
class ParallelConfig:
    tensor: int = setting(1, "Devices over which each layer is split.", at_least=1)
    pipeline: int = setting(1, "Stages into which the layers are divided.", at_least=1)
    data: int = setting(1, "Data-parallel copies within one serving replica.", at_least=1)
    sequence: int = setting(1, "Devices over which each sequence is split.", at_least=1)
    expert: int = setting(1, "Devices over which the experts are divided.", at_least=1)
