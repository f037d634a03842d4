"""From logits to tokens, in torch's own operations."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# A cut seldom leaves more tokens than this, which spares most rows a sort of the whole vocabulary.
_SHORTLIST = 1024
_BLOCK = 128


def choose(logits: Tensor, settings: NDArray[np.float64], draws: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-prob. `draws` are uniform in [0, 1), and are all the randomness there is.

    `settings` has each row's temperature, top-p, top-k and min-p. Tokens take their shares of [0, 1) in the
    vocabulary's order, or from the likeliest down if any of the three cuts is set.
    """
    targets = torch.as_tensor(draws, device=logits.device)[:, None]
    if (settings == settings[0]).all():
        return _choose_alike(logits, targets, *settings[0].tolist())
    tokens, logprobs = (logits.new_empty(len(logits), dtype=dtype) for dtype in (torch.int64, torch.float32))
    for setting in np.unique(settings, axis=0):
        rows = torch.as_tensor(np.flatnonzero((settings == setting).all(1)), device=logits.device)
        tokens[rows], logprobs[rows] = _choose_alike(logits[rows], targets[rows], *setting.tolist())
    return tokens, logprobs


def _choose_alike(
    logits: Tensor, targets: Tensor, temperature: float, top_p: float, top_k: float, min_p: float
) -> tuple[Tensor, Tensor]:
    if temperature not in (0, 1):
        logits = logits.float() / temperature
    weights = logits.softmax(-1, dtype=torch.float32)
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif top_k:
        tokens, _ = _draw_likeliest(weights, targets, int(top_k), top_p, min_p, is_top_k=True)
    elif top_p < 1 or min_p:
        tokens, short = _draw_likeliest(weights, targets, _SHORTLIST, top_p, min_p)
        if short.any():
            tokens[short], _ = _draw_likeliest(weights[short], targets[short], weights.shape[-1], top_p, min_p)
    else:
        tokens = _draw(weights, targets)
    return tokens[:, 0], weights.gather(1, tokens)[:, 0].log()


def _draw_likeliest(
    weights: Tensor, targets: Tensor, count: int, top_p: float, min_p: float, is_top_k: bool = False
) -> tuple[Tensor, Tensor]:
    """Draws among the `count` likeliest tokens, cut to top-p and min-p. Also says in which rows neither cut any."""
    weights, candidates = weights.topk(min(count, weights.shape[-1]))
    cut = weights < min_p * weights[:, :1]
    if top_p < 1:
        totals = weights.cumsum(-1)
        # Top-p applies to what top-k has left.
        cut |= totals - weights >= top_p * (totals[:, -1:] if is_top_k else 1)
    return candidates.gather(1, _draw(weights.masked_fill(cut, 0), targets)), ~cut[:, -1]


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
