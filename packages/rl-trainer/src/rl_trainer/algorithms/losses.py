"""The losses. Every token carries its own weight, so the sum is the same for any micro-batch cut."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rl_config import AlgorithmConfig
from rl_controller import Batch
from rl_engines import TokenOutputs

# Bounds a log-ratio before it is exponentiated: past 88 the result is infinite in float32, and its gradient NaN.
_MAX_LOG_RATIO = 20.0


def token_weights(batch: Batch, aggregation: str = "token-mean", max_new_tokens: int = 1) -> Tensor:
    """Each response token's weight in the loss of one update, taken over the whole of `batch`. Masked tokens get 0.

    `max_new_tokens` is the constant by which `seq-mean-token-sum-norm` divides.
    """
    counts = torch.tensor([int(row.sum()) for row in batch.rows("loss_mask")], dtype=torch.float64)
    sequences = counts.count_nonzero()
    divisor = {
        "token-mean": counts.sum(),
        "seq-mean-token-mean": sequences * counts,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * max_new_tokens,
    }[aggregation]
    by_row = torch.ones_like(counts) / divisor.clamp(min=1)
    return by_row.repeat_interleave(torch.tensor(batch.lengths("loss_mask"), dtype=torch.long)) * batch.flat(
        "loss_mask"
    )


def clipped_loss(log_ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate for each token, and whether a clip holds its gradient at 0."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    limited = torch.where(
        advantages >= 0, ratio.clamp(max=1 + config.clip_high), ratio.clamp(1 - config.clip_low, config.dual_clip)
    )
    return -advantages * limited, (limited != ratio) & (advantages != 0)


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference) at each token. It is capped, so that one token can't fill a step."""
    log_ratio = (ref_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=10)


@dataclass(frozen=True)
class PolicyLoss:
    """A loss function for `Engine.forward_backward`.

    It reads the per-token columns `loss_mask`, `advantages`, `weights` and `sampler_logprobs`, and `ref_logprobs`
    if the loss has a KL term. Without `old_logprobs` the weights are those that sampled, so the ratio is 1.
    Its metrics are sums over the tokens, apart from `kl`, which is weighted like the loss.
    """

    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        # Selecting comes first, since a NaN at a masked place would survive being multiplied by 0.
        mask = batch.flat("loss_mask")
        logprobs = outputs.logprobs[mask]

        def column(name: str) -> Tensor:
            return batch.flat(name)[mask].to(logprobs.dtype)

        old = column("old_logprobs") if "old_logprobs" in batch else logprobs.detach()
        weights = column("weights")
        losses, clipped = clipped_loss(logprobs - old, column("advantages"), self.config)
        loss = (losses * weights).sum()
        metrics: dict[str, Tensor | float] = {
            "tokens": len(logprobs),
            "clipped": clipped.sum(),
            "logprob_gap": (old - column("sampler_logprobs")).abs().sum(),
        }
        if self.config.kl_coef and self.config.kl_in == "loss":
            kl = metrics["kl"] = (kl_estimate(logprobs, column("ref_logprobs")) * weights).sum()
            loss = loss + self.config.kl_coef * kl
        return loss, metrics


@dataclass(frozen=True)
class ValueLoss:
    """PPO's clipped value loss, for a `value_model` engine.

    It reads the per-token columns `loss_mask`, `old_values`, `returns` and `weights`. Its metric counts tokens.
    """

    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        mask, clip = batch.flat("loss_mask"), self.config.value_clip or math.inf
        values = outputs.values[mask]
        old, returns, weights = (
            batch.flat(name)[mask].to(values.dtype) for name in ("old_values", "returns", "weights")
        )
        free, limited = (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()
        clipped = limited > free
        return (0.5 * torch.where(clipped, limited, free) * weights).sum(), {"clipped": clipped.sum()}
