"""From logits to tokens."""

import torch
from torch import Tensor

from rl_rollout.base import SamplingParams


def choose(logits: Tensor, params: SamplingParams, draws: list[float]) -> tuple[list[int], list[float]]:
    """A token for each row and its log-prob. `draws` are uniform in [0, 1), and are all the randomness there is."""
    if params.temperature not in (0, 1):
        logits = logits.float() / params.temperature
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif not params.top_k and params.top_p == 1:
        tokens = _draw(logprobs.exp(), draws)
    else:
        size = logprobs.shape[-1]
        likeliest, candidates = logprobs.topk(min(params.top_k or size, size))
        weights = likeliest.exp_()
        if params.top_p < 1:
            before = weights.cumsum(-1) - weights
            weights = weights.masked_fill(before >= params.top_p * weights.sum(-1, keepdim=True), 0)
        tokens = candidates.gather(1, _draw(weights, draws))
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _draw(weights: Tensor, draws: list[float]) -> Tensor:
    # In float32, the running sum over a large vocabulary would swallow the unlikely tokens.
    totals = weights.cumsum(-1, dtype=torch.float64)
    targets = totals.new_tensor(draws)[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, targets, right=True).clamp_(max=weights.shape[-1] - 1)
