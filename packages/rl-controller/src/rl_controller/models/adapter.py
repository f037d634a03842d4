"""Which weights `model.lora` adapts. It is known without peft, and without the model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from rl_config import ConfigError, LoraConfig
from rl_controller.models.families import family_of
from rl_controller.models.matrices import Matrix, Update, matrices_of


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    matrices: dict[str, Matrix]
    """By the weight's name: linear layers in alphabetical order, and then experts in the model's."""
    start: Mapping[str, Update] = field(default_factory=dict, compare=False, repr=False)
    """What it begins as, if `model.path` is an adapter folder. Otherwise it begins as no change."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def parameters(self) -> int:
        sizes = ((matrix.experts or 1) * (matrix.inputs + matrix.outputs) for matrix in self.matrices.values())
        return self.rank * sum(sizes)

    @property
    def experts(self) -> dict[str, Matrix]:
        return {name: matrix for name, matrix in self.matrices.items() if matrix.experts}

    def without_experts(self) -> "Adapter":
        return replace(self, matrices={name: matrix for name, matrix in self.matrices.items() if not matrix.experts})

    @classmethod
    def of(cls, module: PreTrainedModel, lora: LoraConfig, start: Mapping[str, Update] | None = None) -> "Adapter":
        left_alone = tuple(f".{layer}.weight" for layer in family_of(module.config).unadaptable)
        available = {name: matrix for name, matrix in matrices_of(module).items() if not name.endswith(left_alone)}
        chosen = set() if lora.targets else set(available)
        for target in lora.targets or ([] if available else ["(any)"]):
            chosen |= _matching(target, available)
        names = sorted(name for name in chosen if not available[name].experts)
        names += [name for name, matrix in available.items() if matrix.experts and name in chosen]
        adapter = cls(lora.rank, lora.alpha or 2 * lora.rank, {name: available[name] for name in names}, start or {})
        adapter._check_start()
        return adapter

    def _check_start(self) -> None:
        if (rank := max((update.rank for update in self.start.values()), default=0)) > self.rank:
            raise ConfigError(
                f"model.lora.rank={self.rank} can't go on from the adapter in model.path, whose rank is {rank}. "
                f"Set model.lora.rank={rank} or more."
            )
        if others := self.start.keys() - self.matrices.keys():
            raise ConfigError(
                f"model.lora.targets leaves out {min(others).removesuffix('.weight')}, which the adapter in model.path "
                "changes. Add it, or leave model.lora.targets empty."
            )


def _matching(target: str, available: Mapping[str, Matrix]) -> set[str]:
    """A name that fits both linear layers and experts, such as `down_proj`, means the linear layers."""
    matches = {name for name in available if f".{name.removesuffix('.weight')}".endswith(f".{target}")}
    if linear := {name for name in matches if not available[name].experts}:
        return linear
    matches |= {name for name, x in available.items() if x.experts and name.rpartition(".")[0].endswith(f".{target}")}
    if not matches:
        known = {
            ".".join(name.removesuffix(".weight").split(".")[-2 if matrix.experts else -1 :])
            for name, matrix in available.items()
        }
        raise ConfigError(
            f"model.lora.targets: {target} matches no layer that can be adapted. "
            f"This model has {', '.join(sorted(known)) or 'none'}."
        )
    return matches
