"""From logits to tokens."""

import torch
from torch import Tensor

from rl_rollout.base import SamplingParams

# Top-p seldom needs more tokens than this, which spares most rows a sort of the whole vocabulary.
_SHORTLIST = 1024


def choose(logits: Tensor, params: SamplingParams, draws: list[float]) -> tuple[list[int], list[float]]:
    """A token for each row and its log-prob. `draws` are uniform in [0, 1), and are all the randomness there is."""
    if params.temperature not in (0, 1):
        logits = logits.float() / params.temperature
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    targets = torch.tensor(draws, dtype=torch.float64, device=logits.device)[:, None]
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif not params.top_k and params.top_p == 1:
        tokens = _draw(logprobs.exp(), targets)
    else:
        tokens, short = _draw_likeliest(logprobs, params.top_k or _SHORTLIST, params, targets)
        if not params.top_k and short.any():
            tokens[short] = _draw_likeliest(logprobs[short], logprobs.shape[-1], params, targets[short])[0]
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _draw_likeliest(logprobs: Tensor, count: int, params: SamplingParams, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Draws among the `count` likeliest tokens, cut to top-p. Also says in which rows they hold less mass than that."""
    likeliest, candidates = logprobs.topk(min(count, logprobs.shape[-1]))
    weights = likeliest.exp_()
    totals = weights.cumsum(-1)
    if params.top_p < 1:
        # Top-p applies to what top-k has left.
        weights = weights.masked_fill(totals - weights >= params.top_p * (totals[:, -1:] if params.top_k else 1), 0)
    return candidates.gather(1, _draw(weights, targets)), totals[:, -1] < params.top_p


def _draw(weights: Tensor, targets: Tensor) -> Tensor:
    # In float32, the running sum over a large vocabulary would swallow the unlikely tokens.
    totals = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(totals, targets * totals[:, -1:], right=True).clamp_(max=weights.shape[-1] - 1)
