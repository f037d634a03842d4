"""From hidden states to log-probs and entropy, with only one chunk's logits alive at a time."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import CausalLM, ModelInfo, load_skeleton
from rl_engines.base import TokenOutputs
from rl_engines.logits import LogitKernels, Scoring, scores_of, slices
from rl_engines.memory import tile_logits


class Head:
    """All that an engine needs to know about what its model puts out. This one is the language model's own.

    An instance holds the settings of one call.
    """

    float32_names: ClassVar[tuple[str, ...]] = ()
    """Patterns for the head's parameters that compute in float32 whatever the model does."""

    def __init__(self, temperature: float, entropy: bool, kernels: LogitKernels) -> None:
        self._temperature, self._entropy, self._kernels = temperature, entropy, kernels

    @staticmethod
    def install(module: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
        """Puts the head on a language model that will compute in `dtype`. Returns the weights that it adds."""
        return {}

    @classmethod
    def skeleton(cls, model: ModelConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model on the meta device, as an export of weights in `dtype` describes it."""
        module = load_skeleton(model)
        module.config.architectures, module.config.dtype = [type(module).__name__], dtype
        return module

    @staticmethod
    def resized(info: ModelInfo) -> ModelInfo:
        """The sizes of the model with this head."""
        return info

    def scores(self, model: CausalLM, hidden: Tensor, labels: Tensor, chunk_tokens: int) -> Tensor:
        """A float32 column for each label, from the hidden state that predicts it."""
        if (head := model.linear_head) is not None:
            return self.linear_scores(hidden, head.weight, labels, chunk_tokens, split=False, bias=head.bias)

        def score(hidden: Tensor, labels: Tensor) -> Tensor:
            return scores_of(model.logits(hidden), labels, self._temperature, self._entropy)

        # What such a model does to its logits makes float32 copies of them.
        size = min(chunk_tokens, max(4 * tile_logits("cuda") // model.info.vocab_size, 16))
        chunks = zip(hidden.split(size), labels.split(size), strict=True)
        return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], dim=1)

    def linear_scores(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int, split: bool, bias: Tensor | None = None
    ) -> Tensor:
        """The same from an output layer's weight. If that is `split` from a larger one, the scores are those within
        its part of the vocabulary, and a last row has the logarithm of that part's sum of exponentials.
        """
        scoring = Scoring(self._temperature, self._entropy, split, self._kernels)
        scores: Tensor = _LinearHead.apply(hidden, weight, bias, labels, scoring, chunk_tokens)
        return scores

    def outputs(self, scores: Tensor | tuple[Tensor, ...]) -> TokenOutputs:
        return TokenOutputs(*scores)


class _LinearHead(torch.autograd.Function):
    """The backward pass starts with the last chunk's logits, which are kept, and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scoring: Scoring, tokens: int
    ) -> Tensor:
        ctx.chunks, ctx.scoring, parts = slices(len(labels), tokens), scoring, []
        for chunk in ctx.chunks:
            ctx.kept = None
            ctx.kept = scoring.logits(hidden[chunk], weight, bias, labels[chunk])
            parts.append(ctx.kept.scores())
        ctx.save_for_backward(hidden, weight, bias, labels, scores := torch.cat(parts, dim=1))
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, scores = ctx.saved_tensors
        grad_hidden, totals = torch.empty_like(hidden), [None, None]
        for chunk in reversed(ctx.chunks):
            logits, ctx.kept = ctx.kept, None
            logits = logits or ctx.scoring.logits(hidden[chunk], weight, bias, labels[chunk])
            wanted = ctx.needs_input_grad[1:3]
            grad_hidden[chunk], *parts = logits.gradients(scores[:, chunk], grad_scores[:, chunk], *wanted)
            totals = list(map(_added, totals, parts))
            del parts
        return grad_hidden, *totals, None, None, None


def _added(total: Any, part: Any) -> Any:
    return part if total is None else total.float().add_(part)
