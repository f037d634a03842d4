"""The losses. Every token carries its own weight, so the sum is the same for any micro-batch cut.

A loss has two halves. `inputs` takes its flat tensors from a micro-batch, and `compute` does the arithmetic. Neither
has the host read from the device, and torch.compile traces `compute` whole. So masked tokens are not picked out, which
would give a shape that depends on the data: every value of theirs is replaced by 0, a NaN too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl_config import LOSSES, AlgorithmConfig, GapMaskConfig, algorithm_parts
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms.parts import call_part, episodes_of, over_policy_tokens, policy_tokens

# Bounds a log-ratio before it is exponentiated: past 88 the result is infinite in float32, and its gradient NaN.
_MAX_LOG_RATIO = 20.0


def token_weights(batch: Batch, aggregation: str = "token-mean", max_new_tokens: int = 1) -> Tensor:
    """Each response token's weight in the loss of one update, taken over the whole of `batch`. Masked tokens get 0.

    `max_new_tokens` is the constant by which `seq-mean-token-sum-norm` divides. A sequence is an episode, with all its
    rows.
    """
    episode, first_rows = episodes_of(batch)
    trained = policy_tokens(batch).double()
    totals = torch.zeros(len(first_rows), dtype=torch.float64).index_add(0, episode, trained)
    counts, sequences = totals[episode], totals.count_nonzero()
    divisor = {
        "token-mean": trained.sum(),
        "seq-mean-token-mean": sequences * counts,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * max_new_tokens,
    }[aggregation]
    return over_policy_tokens(batch, torch.ones_like(counts) / divisor.clamp(min=1))


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate for each token, and whether a clip holds its gradient at 0."""
    ratio = _exp(logprobs - old_logprobs)
    limited = torch.where(
        advantages >= 0, ratio.clamp(max=1 + config.clip_high), ratio.clamp(1 - config.clip_low, config.dual_clip)
    )
    return -advantages * limited, (limited != ratio) & (advantages != 0)


def _gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, starts: Tensor, kept: Tensor, config: Any
) -> tuple[Tensor, Tensor]:
    """Every token has the mean log-ratio of its sequence's `kept` tokens as its value, and its own gradient."""
    mean = _sequence_means((logprobs - old_logprobs).detach(), starts, kept)
    return clipped_loss(logprobs - logprobs.detach(), -mean, advantages, config)


def _cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight, so no token loses its gradient."""
    ratio = _exp(logprobs - old_logprobs).detach()
    limited = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -limited * advantages * logprobs, limited != ratio


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: str = "k3") -> Tensor:
    """An estimate of KL(policy, reference) at each token. `k3` is capped, so that one token can't fill a step."""
    log_ratio = logprobs - ref_logprobs
    if estimator == "k3":
        log_ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return ((-log_ratio).exp() + log_ratio - 1).clamp(max=10)
    return {"k1": log_ratio, "k2": log_ratio.square() / 2}[estimator]


def _exceeds(rule: GapMaskConfig, drift: Tensor, starts: Tensor, mask: Tensor) -> Tensor:
    """Whether the rule masks each token. `drift` is the trainer's log-prob minus the sampler's, and 0 off `mask`."""
    drift = drift.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    if rule.measure == "ratio":
        measured, high = drift, math.log(rule.high)
        low = -high if rule.low is None else math.log(rule.low) if rule.low else -math.inf
    else:
        measured = drift.square() / 2 if rule.measure == "k2" else drift.expm1() - drift
        low, high = -math.inf, rule.high
    if rule.level == "seq-sum":
        measured = _sequence_sums(measured, starts)
    elif rule.level == "seq-mean":
        measured = _sequence_means(measured, starts, mask)
    beyond = (measured < low) | (measured > high)
    if rule.level == "seq-any":
        beyond = _sequence_sums(beyond.long(), starts) > 0
    return beyond & mask


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _sequence_sums(values: Tensor, starts: Tensor) -> Tensor:
    """For each token, the sum over its sequence. `starts` holds where each token's sequence starts."""
    return torch.zeros_like(values).index_add(0, starts, values)[starts]


def _sequence_means(values: Tensor, starts: Tensor, mask: Tensor) -> Tensor:
    """For each token, the mean over the tokens of its sequence that `mask` marks."""
    counts = _sequence_sums(mask.to(values.dtype), starts).clamp(min=1)
    return _sequence_sums(torch.where(mask, values, 0), starts) / counts


def _sequence_starts(batch: Batch) -> Tensor:
    offsets: Tensor = batch["loss_mask"].offsets()
    places = torch.arange(len(batch.flat("loss_mask")), device=offsets.device)
    return offsets[torch.searchsorted(offsets, places, right=True) - 1]


@dataclass(frozen=True)
class PolicyLoss:
    """A loss function for `Engine.forward_backward`.

    It reads the per-token columns `loss_mask`, `advantages`, `weights` and `sampler_logprobs`, and as `config` needs
    them `ref_logprobs` and `teacher_logprobs`. Without `old_logprobs`, the weights haven't changed in this step, so
    the ratio is 1. Its metrics are sums over the tokens, or for `masked_samples` over the rows.
    """

    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", algorithm_parts(self.config))

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        return self.compute(outputs, self.inputs(batch))

    @property
    def traceable(self) -> bool:
        """False with a user's `algorithm.loss`, which is given only the policy's tokens."""
        return self.config.loss in LOSSES

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        names = ["loss_mask", "advantages", "weights", "sampler_logprobs"]
        names += [name for name in ("old_logprobs", "ref_logprobs", "teacher_logprobs") if name in batch]
        return {name: batch.flat(name) for name in names} | {"starts": _sequence_starts(batch)}

    def compute(self, outputs: TokenOutputs, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor | float]]:
        config, mask, starts = self.config, inputs["loss_mask"], inputs["starts"]
        logprobs = torch.where(mask, outputs.logprobs, 0)

        def column(name: str) -> Tensor:
            return torch.where(mask, inputs[name].to(logprobs.dtype), 0)

        old = column("old_logprobs") if "old_logprobs" in inputs else logprobs.detach()
        weights, advantages, drift = column("weights"), column("advantages"), old - column("sampler_logprobs")
        metrics: dict[str, Tensor | float] = {"tokens": mask.sum(), "logprob_gap": drift.abs().sum()}
        if config.teacher:
            excess = old - column("teacher_logprobs")
            advantages, metrics["teacher_kl"] = advantages - config.teacher_coef * excess, excess.sum()

        kept = mask
        if config.gap_masks:
            # The other tokens keep their weights, so no rank needs to know what another has masked.
            masked = torch.stack([_exceeds(rule, drift, starts, mask) for rule in config.gap_masks]).any(0)
            kept, weights = mask & ~masked, torch.where(masked, 0, weights)
            by_sequence = torch.zeros_like(starts).index_add(0, starts, masked.long())
            metrics |= {"masked": masked.sum(), "masked_samples": (by_sequence > 0).sum()}

        losses, clipped = self._token_losses(logprobs, old, advantages, starts, mask, kept)
        metrics["clipped"] = (clipped & kept).sum()
        if config.correction != "none":
            # The clip holds the policy near the step's first weights. This accounts for the sampler's being others.
            importance = _exp(drift if config.correction == "token" else _sequence_sums(drift, starts))
            losses = losses * importance.clamp(max=config.correction_cap)
            metrics["capped"] = ((importance > config.correction_cap) & mask).sum()

        loss = (losses * weights).sum()
        if config.kl_coef and config.kl_in == "loss":
            kl = kl_estimate(logprobs, column("ref_logprobs"), config.kl_estimator)
            loss, metrics["kl"] = loss + config.kl_coef * (kl * weights).sum(), kl.detach().sum()
        if config.entropy_coef:
            assert outputs.entropy is not None, "An entropy bonus needs forward_backward(..., entropy=True)."
            entropy = torch.where(mask, outputs.entropy, 0)
            loss, metrics["entropy"] = loss - config.entropy_coef * (entropy * weights).sum(), entropy.detach().sum()
        return loss, metrics

    def _token_losses(
        self, logprobs: Tensor, old: Tensor, advantages: Tensor, starts: Tensor, mask: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped. `kept` is `mask` without what `gap_masks` take out."""
        config = self.config
        if config.loss == "ppo":
            return clipped_loss(logprobs, old, advantages, config)
        if config.loss == "gspo":
            return _gspo(logprobs, old, advantages, starts, kept, config)
        if config.loss == "cispo":
            return _cispo(logprobs, old, advantages, config)

        offered = {"logprobs": logprobs[mask], "old_logprobs": old[mask], "advantages": advantages[mask]}
        sequences = starts[mask].unique_consecutive(return_inverse=True)[1]
        result = call_part(config.loss, "loss", {}, offered | {"sequences": sequences, "config": config})
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(sequences))
        if getattr(losses, "shape", None) != sequences.shape:
            raise ValueError(
                f"algorithm.loss must return a loss for each of the {len(sequences)} tokens, not {losses}."
            )
        spread = losses.new_zeros(mask.shape).masked_scatter(mask, losses)
        return spread, torch.zeros_like(mask).masked_scatter(mask, clipped.bool())


@dataclass(frozen=True)
class ValueLoss:
    """PPO's clipped value loss, for a `value_model` engine.

    It reads the per-token columns `loss_mask`, `old_values`, `returns` and `weights`. Its metric counts tokens.
    """

    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    traceable = True

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        return self.compute(outputs, self.inputs(batch))

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {name: batch.flat(name) for name in ("loss_mask", "old_values", "returns", "weights")}

    def compute(self, outputs: TokenOutputs, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor | float]]:
        mask, clip = inputs["loss_mask"], self.config.value_clip or math.inf
        values = torch.where(mask, outputs.values, 0)
        old, returns, weights = (
            torch.where(mask, inputs[name].to(values.dtype), 0) for name in ("old_values", "returns", "weights")
        )
        free, limited = (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()
        clipped = limited > free
        return (0.5 * torch.where(clipped, limited, free) * weights).sum(), {"clipped": clipped.sum()}
