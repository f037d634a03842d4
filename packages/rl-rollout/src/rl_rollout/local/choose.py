"""From logits to tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_rollout.base import SamplingParams

# Top-p seldom needs more tokens than this, which spares most rows a sort of the whole vocabulary.
_SHORTLIST = 1024
_BLOCK = 128


def choose(logits: Tensor, params: SamplingParams, draws: list[float]) -> tuple[list[int], list[float]]:
    """A token for each row and its log-prob. `draws` are uniform in [0, 1), and are all the randomness there is."""
    if params.temperature not in (0, 1):
        logits = logits.float() / params.temperature
    weights = logits.softmax(-1, dtype=torch.float32)
    targets = torch.tensor(draws, dtype=torch.float64, device=logits.device)[:, None]
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif not params.top_k and params.top_p == 1:
        tokens = _draw(weights, targets)
    else:
        tokens, short = _draw_likeliest(weights, params.top_k or _SHORTLIST, params, targets)
        if not params.top_k and short.any():
            tokens[short] = _draw_likeliest(weights[short], weights.shape[-1], params, targets[short])[0]
    return tokens[:, 0].tolist(), weights.gather(1, tokens)[:, 0].log().tolist()


def _draw_likeliest(weights: Tensor, count: int, params: SamplingParams, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Draws among the `count` likeliest tokens, cut to top-p. Also says in which rows they hold less mass than that."""
    weights, candidates = weights.topk(min(count, weights.shape[-1]))
    totals = weights.cumsum(-1)
    if params.top_p < 1:
        # Top-p applies to what top-k has left.
        weights = weights.masked_fill(totals - weights >= params.top_p * (totals[:, -1:] if params.top_k else 1), 0)
    return candidates.gather(1, _draw(weights, targets)), totals[:, -1] < params.top_p


def _draw(weights: Tensor, targets: Tensor) -> Tensor:
    """First a block of tokens and then one in it, which spares a running sum over the whole vocabulary."""
    spare = -weights.shape[1] % _BLOCK
    blocks = (F.pad(weights, (0, spare)) if spare else weights).unflatten(1, (-1, _BLOCK))
    block, targets = _find(blocks.sum(-1), targets)
    token, _ = _find(blocks.take_along_dim(block[..., None], 1)[:, 0], targets)
    return (block * _BLOCK + token).clamp_(max=weights.shape[1] - 1)


def _find(weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in which each target falls, and how far into it. In float32, the sum would swallow small weights."""
    totals = weights.cumsum(-1, dtype=torch.float64)
    targets = targets.clamp(0, 1 - 1e-15) * totals[:, -1:]
    found = torch.searchsorted(totals, targets, right=True).clamp_(max=weights.shape[1] - 1)
    return found, 1 - (totals.gather(1, found) - targets) / weights.gather(1, found)
