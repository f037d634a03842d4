"""Which layers `model.lora` adapts. It is known without peft, and without weights."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rl_config import ConfigError, LoraConfig


class Layer(NamedTuple):
    inputs: int
    outputs: int
    transposed: bool
    """Whether the weight is stored as [inputs, outputs], as GPT-2's are."""


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    layers: dict[str, Layer]

    @property
    def parameters(self) -> int:
        return self.rank * sum(layer.inputs + layer.outputs for layer in self.layers.values())

    @classmethod
    def of(cls, module: PreTrainedModel, lora: LoraConfig) -> "Adapter":
        if getattr(module.config, "quantization_config", None):
            raise ConfigError(f"model.lora.rank={lora.rank} needs a model that is not quantized, to merge into.")
        linear, output = {}, module.get_output_embeddings()
        for name, part in module.named_modules():
            if isinstance(part, Conv1D):
                linear[name] = Layer(part.weight.shape[0], part.nf, True)
            # Some routers derive from Linear, but return more than its result.
            elif isinstance(part, nn.Linear) and part is not output and "Router" not in type(part).__name__:
                linear[name] = Layer(part.in_features, part.out_features, False)
        known, chosen = sorted({name.rpartition(".")[2] for name in linear}), set()
        for target in lora.targets or known or ["(any)"]:
            if not (matches := {name for name in linear if f".{name}".endswith(f".{target}")}):
                raise ConfigError(
                    f"model.lora.targets: {target} matches no layer that can be adapted. "
                    f"This model has {', '.join(known) or 'none'}."
                )
            chosen |= matches
        return cls(lora.rank, lora.alpha or 2 * lora.rank, {name: linear[name] for name in sorted(chosen)})
