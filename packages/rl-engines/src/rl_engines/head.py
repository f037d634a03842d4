"""From hidden states to log-probs and entropy, with only one chunk's logits alive at a time."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import CausalLM, ModelInfo, load_skeleton
from rl_engines.base import TokenOutputs
from rl_engines.memory import tile_logits


class Head:
    """All that an engine needs to know about what its model puts out. This one is the language model's own.

    An instance holds the settings of one call.
    """

    float32_names: ClassVar[tuple[str, ...]] = ()
    """Patterns for the head's parameters that compute in float32 whatever the model does."""

    def __init__(self, temperature: float, entropy: bool) -> None:
        self._temperature, self._entropy = temperature, entropy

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
        return score_tokens(
            model, hidden, labels, temperature=self._temperature, entropy=self._entropy, chunk_tokens=chunk_tokens
        )

    def linear_scores(self, hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int, split: bool) -> Tensor:
        """The same from an output layer's weight. If that is `split` from a larger one, the scores are those within
        its part of the vocabulary, and a last row has the logarithm of that part's sum of exponentials.
        """
        arguments = labels, self._temperature, self._entropy, chunk_tokens, split
        scores: Tensor = _LinearHead.apply(hidden, weight, None, *arguments)
        return scores

    def outputs(self, scores: Tensor) -> TokenOutputs:
        return TokenOutputs(*scores)


def score_tokens(
    model: CausalLM, hidden: Tensor, labels: Tensor, *, temperature: float, entropy: bool, chunk_tokens: int
) -> Tensor:
    """Row 0 holds each label's log-prob; with `entropy`, row 1 holds the entropy at its place."""
    if (head := model.linear_head) is not None:
        arguments = labels, temperature, entropy, chunk_tokens, False
        scores: Tensor = _LinearHead.apply(hidden, head.weight, head.bias, *arguments)
        return scores

    def score(hidden: Tensor, labels: Tensor) -> Tensor:
        return _scores(_log_softmax(model.logits(hidden), temperature), labels, entropy)

    chunks = zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], dim=1)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def _scores(logprobs: Tensor, labels: Tensor, entropy: bool) -> Tensor:
    chosen = logprobs.gather(1, labels[:, None])[:, 0]
    if not entropy:
        return chosen[None]
    return torch.stack([chosen, -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)])


def _slices(count: int, size: int) -> list[slice]:
    """At least one, so that a rank with nothing to score still has a gradient to reduce with the others."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def _tiles(logits: Tensor) -> list[slice]:
    return _slices(len(logits), max(tile_logits(logits.device.type) // logits.shape[1], 1))


class _LinearHead(torch.autograd.Function):
    """The backward pass starts with the last chunk's logits, which are kept, and computes the others again.

    It turns logits into their gradient in place, so a chunk takes one buffer, in the type that the model computes in.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        entropy: bool,
        chunk_tokens: int,
        split: bool,
    ) -> Tensor:
        scores = hidden.new_empty(1 + entropy + split, len(labels), dtype=torch.float32)
        ctx.chunks, ctx.settings = _slices(len(labels), chunk_tokens), (temperature, entropy, split)
        for chunk in ctx.chunks:
            ctx.kept = None
            ctx.kept = F.linear(hidden[chunk], weight, bias)
            for tile in _tiles(ctx.kept):
                logprobs = _log_softmax(ctx.kept[tile], temperature)
                scores[: 1 + entropy, chunk][:, tile] = _scores(logprobs, labels[chunk][tile], entropy)
            if split:
                scores[-1, chunk] = (
                    ctx.kept.gather(1, labels[chunk, None])[:, 0].float() / temperature - scores[0, chunk]
                )
        ctx.save_for_backward(hidden, weight, bias, labels, scores)
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, scores = ctx.saved_tensors
        grad_hidden, grad_weight = torch.empty_like(hidden), None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in reversed(ctx.chunks):
            grad, ctx.kept = ctx.kept, None
            if grad is None:
                grad = F.linear(hidden[chunk], weight, bias)
            own, factor = hidden[chunk], None
            if ctx.settings == (1, False, False) and grad_bias is None:
                # One pass over the logits: the factor of each row is applied to the far smaller hidden states.
                factor, missing = -grad_scores[0, chunk, None], scores[0, chunk].expm1().to(grad.dtype)
                for tile in _tiles(grad):
                    grad[tile] = grad[tile].softmax(-1)
                # On a CPU, `scatter_` would copy all of them to float32 and back.
                grad[torch.arange(len(grad), device=grad.device), labels[chunk]] = missing
                own = (own * factor).to(own.dtype)
            else:
                for tile in _tiles(grad):
                    columns = (x[..., chunk][..., tile, None] for x in (labels, scores, grad_scores))
                    grad[tile] = _logit_gradient(grad[tile], *ctx.settings, *columns)
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad_hidden[chunk] = grad @ weight if factor is None else grad @ weight * factor
            if ctx.needs_input_grad[1]:
                part = grad.T @ own
                grad_weight = part if grad_weight is None else grad_weight.float().add_(part)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None


def _logit_gradient(
    logits: Tensor, temperature: float, entropy: bool, split: bool, labels: Tensor, scores: Tensor, grad_scores: Tensor
) -> Tensor:
    """With p the probabilities: d(log p[y]) = onehot(y) - p, d(entropy) = -p (log p + entropy), d(log sum) = p."""
    logprobs, grad_scores = _log_softmax(logits, temperature), grad_scores / temperature
    factor = grad_scores[-1] - grad_scores[0] if split else -grad_scores[0]
    if entropy:
        factor = factor - (logprobs + scores[1]) * grad_scores[1]
    return logprobs.exp_().mul_(factor).scatter_add_(1, labels, grad_scores[0])
