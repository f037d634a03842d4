"""The losses. Every token carries its own weight, so the sum is the same for any micro-batch cut."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl_config import AlgorithmConfig
from rl_config.algorithm import algorithm_parts
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms.parts import call_part, episodes_of, policy_tokens

# Bounds a log-ratio before it is exponentiated: past 88 the result is infinite in float32, and its gradient NaN.
_MAX_LOG_RATIO = 20.0


def token_weights(batch: Batch, aggregation: str = "token-mean", max_new_tokens: int = 1) -> Tensor:
    """Each response token's weight in the loss of one update, taken over the whole of `batch`. Masked tokens get 0.

    `max_new_tokens` is the constant by which `seq-mean-token-sum-norm` divides. A sequence is an episode, with all its
    rows.
    """
    episode, first_rows = episodes_of(batch)
    own = policy_tokens(batch).double()
    totals = torch.zeros(len(first_rows), dtype=torch.float64).index_add(0, episode, own)
    counts, sequences = totals[episode], totals.count_nonzero()
    divisor = {
        "token-mean": own.sum(),
        "seq-mean-token-mean": sequences * counts,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * max_new_tokens,
    }[aggregation]
    by_row = torch.ones_like(counts) / divisor.clamp(min=1)
    lengths = torch.tensor(batch.lengths("loss_mask"), dtype=torch.long)
    return by_row.repeat_interleave(lengths) * batch.flat("loss_mask")


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate for each token, and whether a clip holds its gradient at 0."""
    ratio = _exp(logprobs - old_logprobs)
    limited = torch.where(
        advantages >= 0, ratio.clamp(max=1 + config.clip_high), ratio.clamp(1 - config.clip_low, config.dual_clip)
    )
    return -advantages * limited, (limited != ratio) & (advantages != 0)


def _gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sequences: Tensor, config: Any
) -> tuple[Tensor, Tensor]:
    """Every token has its sequence's mean log-ratio as its value, and its own gradient."""
    log_ratio = (logprobs - old_logprobs).detach()
    mean = _sequence_sums(log_ratio, sequences) / _sequence_sums(torch.ones_like(log_ratio), sequences)
    return clipped_loss(logprobs - logprobs.detach(), -mean, advantages, config)


def _cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight, so no token loses its gradient."""
    ratio = _exp(logprobs - old_logprobs).detach()
    limited = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -limited * advantages * logprobs, limited != ratio


_LOSSES: dict[str, Callable[..., Any]] = {"ppo": clipped_loss, "gspo": _gspo, "cispo": _cispo}


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: str = "k3") -> Tensor:
    """An estimate of KL(policy, reference) at each token. `k3` is capped, so that one token can't fill a step."""
    log_ratio = logprobs - ref_logprobs
    if estimator == "k3":
        log_ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return ((-log_ratio).exp() + log_ratio - 1).clamp(max=10)
    return {"k1": log_ratio, "k2": log_ratio.square() / 2}[estimator]


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _sequence_sums(values: Tensor, sequences: Tensor) -> Tensor:
    """For each token, the sum over its sequence."""
    return torch.zeros_like(values).index_add(0, sequences, values)[sequences]


@dataclass(frozen=True)
class PolicyLoss:
    """A loss function for `Engine.forward_backward`.

    It reads the per-token columns `loss_mask`, `advantages`, `weights` and `sampler_logprobs`, and as `config` needs
    them `ref_logprobs` and `teacher_logprobs`. Without `old_logprobs`, the weights haven't changed in this step, so
    the ratio is 1. Its metrics are sums over the tokens, apart from `kl`, which is weighted like the loss.
    """

    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        # Selecting comes first, since a NaN at a masked place would survive being multiplied by 0.
        config, mask = algorithm_parts(self.config), batch.flat("loss_mask")
        logprobs = outputs.logprobs[mask]
        rows = torch.repeat_interleave(torch.tensor(batch.lengths("loss_mask"), device=mask.device))[mask]
        sequences = rows.unique_consecutive(return_inverse=True)[1]

        def column(name: str) -> Tensor:
            return batch.flat(name)[mask].to(logprobs.dtype)

        old = column("old_logprobs") if "old_logprobs" in batch else logprobs.detach()
        weights, advantages, drift = column("weights"), column("advantages"), old - column("sampler_logprobs")
        metrics: dict[str, Tensor | float] = {"tokens": len(logprobs), "logprob_gap": drift.abs().sum()}
        if config.teacher:
            excess = old - column("teacher_logprobs")
            advantages, metrics["teacher_kl"] = advantages - config.teacher_coef * excess, excess.sum()

        offered = {"logprobs": logprobs, "old_logprobs": old, "advantages": advantages, "sequences": sequences}
        losses = call_part(config.loss, "loss", _LOSSES, offered | {"config": config})
        if isinstance(losses, tuple):
            losses, metrics["clipped"] = losses[0], losses[1].sum()
        if getattr(losses, "shape", None) != logprobs.shape:
            raise ValueError(f"algorithm.loss must return a loss for each of the {len(logprobs)} tokens, not {losses}.")
        if config.correction != "none":
            # The clip holds the policy near the step's first weights. This accounts for the sampler's being others.
            importance = _exp(drift if config.correction == "token" else _sequence_sums(drift, sequences))
            losses = losses * importance.clamp(max=config.correction_cap)
            metrics["capped"] = (importance > config.correction_cap).sum()

        loss = (losses * weights).sum()
        if config.kl_coef and config.kl_in == "loss":
            kl = metrics["kl"] = (kl_estimate(logprobs, column("ref_logprobs"), config.kl_estimator) * weights).sum()
            loss = loss + config.kl_coef * kl
        if config.entropy_coef:
            assert outputs.entropy is not None, "An entropy bonus needs forward_backward(..., entropy=True)."
            loss = loss - config.entropy_coef * (outputs.entropy[mask] * weights).sum()
            metrics["entropy"] = outputs.entropy[mask].sum()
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
