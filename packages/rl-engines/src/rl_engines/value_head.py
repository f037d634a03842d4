"""A scalar head in place of a language model's output layer."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import CausalLM, ModelInfo
from rl_engines.base import TokenOutputs
from rl_engines.head import Head
from rl_engines.logits import LogitKernels


def initial_value_head(hidden_size: int) -> dict[str, Tensor]:
    """The same on every rank and engine, and so small that the first values are near 0."""
    weight = torch.randn(1, hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    return {"score.weight": weight / (hidden_size + 1), "score.bias": torch.zeros(1, device="cpu")}


class ValueHead(Head):
    """It computes in float32: bfloat16 would round a value near 1 to steps of 1/256."""

    float32_names = (r"^score\.",)

    def __init__(self, temperature: float, entropy: bool, kernels: LogitKernels) -> None:
        if entropy:
            raise ValueError("A value model has no entropy.")
        super().__init__(temperature, entropy, kernels)

    @staticmethod
    def install(module: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
        output: Any = module.get_output_embeddings()
        size, place = output.weight.shape[1], output.weight.device
        # The model still calls its output layer, so one without outputs stays. A tied embedding keeps the weight.
        del output.weight
        output.register_buffer("weight", torch.empty(0, size, dtype=dtype, device=place), persistent=False)
        output.bias = None
        initial = initial_value_head(size)
        module.score = nn.Linear(size, 1, device="meta")
        state = {name.removeprefix("score."): tensor.to(place) for name, tensor in initial.items()}
        module.score.load_state_dict(state, assign=True)
        return initial

    @classmethod
    def skeleton(cls, model: ModelConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """transformers loads the export as a token classifier with one label."""
        cls.install(module := super().skeleton(model, dtype), torch.float32)
        name = type(module).__name__.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        settings = {"num_labels": 1, "classifier_dropout": 0.0, "tie_word_embeddings": False}
        module.config.update({"architectures": [f"{name}ForTokenClassification"], **settings})
        vars(module).pop("generation_config", None)
        return module

    @staticmethod
    def resized(info: ModelInfo) -> ModelInfo:
        added = info.hidden_size + 1 - (0 if info.tied else info.vocab_size * info.hidden_size)
        outer = info.outer_parameters + added
        return replace(info, vocab_size=1, parameters=info.parameters + added, outer_parameters=outer)

    def scores(self, model: CausalLM, hidden: Tensor, labels: Tensor, chunk_tokens: int) -> Tensor:
        score: Any = model.module.score
        return F.linear(hidden.float(), score.weight, score.bias).T

    def outputs(self, scores: Tensor | tuple[Tensor, ...]) -> TokenOutputs:
        return TokenOutputs(values=scores[0])
