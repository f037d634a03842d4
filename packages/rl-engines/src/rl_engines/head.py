"""From hidden states to log-probs and entropy, with only one chunk's logits alive at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl_controller.models import CausalLM


def score_tokens(
    model: CausalLM, hidden: Tensor, labels: Tensor, *, temperature: float, entropy: bool, chunk_tokens: int
) -> Tensor:
    """Row 0 holds each label's log-prob; with `entropy`, row 1 holds the entropy at its place."""
    if (head := model.linear_head) is not None:
        scores: Tensor = _LinearHead.apply(hidden, head.weight, head.bias, labels, temperature, entropy, chunk_tokens)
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


class _LinearHead(torch.autograd.Function):
    """The backward pass starts with the last chunk, which is kept, and computes the others again."""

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
    ) -> Tensor:
        scores = hidden.new_empty(1 + entropy, len(labels), dtype=torch.float32)
        ctx.chunks = [slice(start, start + chunk_tokens) for start in range(0, len(labels), chunk_tokens)]
        for chunk in ctx.chunks:
            ctx.kept = None
            ctx.kept = _log_softmax(F.linear(hidden[chunk], weight, bias), temperature)
            scores[:, chunk] = _scores(ctx.kept, labels[chunk], entropy)
        ctx.temperature = temperature
        ctx.save_for_backward(hidden, weight, bias, labels, scores)
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, scores = ctx.saved_tensors
        grad_scores = grad_scores / ctx.temperature
        grad_hidden, grad_weight = torch.empty_like(hidden), None
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for chunk in reversed(ctx.chunks):
            logprobs, ctx.kept = ctx.kept, None
            if logprobs is None:
                logprobs = _log_softmax(F.linear(hidden[chunk], weight, bias), ctx.temperature)
            # With p the probabilities: d(log p[y]) = onehot(y) - p, and d(entropy) = -p (log p + entropy).
            grad_chosen = grad_scores[0, chunk, None]
            factor = -grad_chosen
            if len(scores) == 2:
                factor = (logprobs + scores[1, chunk, None]).mul_(-grad_scores[1, chunk, None]).sub_(grad_chosen)
            grad = logprobs.exp_().mul_(factor).scatter_add_(1, labels[chunk, None], grad_chosen)
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(weight.dtype)
            grad_hidden[chunk] = grad @ weight
            part = grad.T @ hidden[chunk]
            grad_weight = part if grad_weight is None else grad_weight.float().add_(part)
            del logprobs, factor, grad, part
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
