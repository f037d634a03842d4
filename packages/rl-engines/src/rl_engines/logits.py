"""One chunk's logits: the scores that they give, and the gradients of the output layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_engines.memory import tile_logits
from rl_engines.trial import CheckedAtFirstUse

_PART = 4096
_TRIED_ROWS = 1000


class LogitKernels:
    """Compiled, each reads the logits as they are and makes no float32 copy."""

    def __init__(self, enabled: bool) -> None:
        self.scores = CheckedAtFirstUse(scores_of, "the head", enabled, tried_rows=_TRIED_ROWS)
        self.gradient = CheckedAtFirstUse(_to_gradient, "the head's gradient", enabled, tried_rows=_TRIED_ROWS)


@dataclass(frozen=True)
class Scoring:
    """The scores' rows are the log-prob, with `entropy` that, and with `split` the log of the sum of exponentials."""

    temperature: float
    entropy: bool
    split: bool
    kernels: LogitKernels

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> "Logits | PartedLogits":
        if hidden.is_cpu and bias is None and not (self.entropy or self.split or self.kernels.scores.compiled.active):
            return PartedLogits(hidden, weight, labels, self.temperature)
        return Logits(hidden, weight, bias, labels, self)


def scores_of(logits: Tensor, labels: Tensor, temperature: Tensor | float, entropy: bool) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, labels[:, None])[:, 0]
    if not entropy:
        return chosen[None]
    return torch.stack([chosen, -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)])


def _to_gradient(logits: Tensor, temperature: Tensor, columns: tuple[Tensor, ...]) -> Tensor:
    """In place, p (factor + slope log p) for the probabilities p. The columns are log(sum), factor and any slope."""
    logprobs = logits.float() / temperature - columns[0][:, None]
    factor = columns[1][:, None] if len(columns) == 2 else columns[1][:, None] + columns[2][:, None] * logprobs
    return logits.copy_(logprobs.exp() * factor)


def slices(count: int, size: int) -> list[slice]:
    """Only the first is short. There is at least one, so that a rank with nothing to score has a gradient to reduce."""
    return [slice(max(end - size, 0), end) for end in reversed(range(count, 0, -size))] or [slice(0, 0)]


def _tiles(logits: Tensor) -> list[slice]:
    return slices(len(logits), max(tile_logits(logits.device.type) // logits.shape[1], 1))


class Logits:
    """They turn into their gradient in place, so a chunk takes one buffer, in the type that the model computes in."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scoring: Scoring) -> None:
        self._hidden, self._weight, self._labels, self._scoring = hidden, weight, labels.clone(), scoring
        self._logits = F.linear(hidden, weight, bias)
        self._temperature = hidden.new_full((), scoring.temperature, dtype=torch.float32)
        self._chosen = self._logits.gather(1, labels[:, None])[:, 0].float() / scoring.temperature

    def scores(self) -> Tensor:
        logits, labels, settings = self._logits, self._labels, (self._temperature, self._scoring.entropy)
        if (kernel := self._scoring.kernels.scores).compiled.active:
            scores = kernel(self._scoring.entropy, len(logits), logits, labels, *settings)
        else:
            scores = torch.cat([scores_of(logits[tile], labels[tile], *settings) for tile in _tiles(logits)], dim=1)
        return torch.cat([scores, (self._chosen - scores[0])[None]]) if self._scoring.split else scores

    def gradients(self, scores: Tensor, grad_scores: Tensor, weight: bool, bias: bool) -> list[Tensor | None]:
        """With p the probabilities: d(log p[y]) = onehot(y) - p, d(entropy) = -p (log p + entropy), d(log sum) = p."""
        grad, scoring, grad_scores = self._logits, self._scoring, grad_scores / self._scoring.temperature
        others = grad_scores[-1] if scoring.split else torch.zeros_like(scores[0])
        others = others - scores[1] * grad_scores[1] if scoring.entropy else others
        slope = [-grad_scores[1]] if scoring.entropy else []
        columns = self._chosen - scores[0], others - grad_scores[0], *slope
        if (kernel := scoring.kernels.gradient).compiled.active:
            kernel(scoring.entropy, len(grad), grad, self._temperature, columns)
        else:
            for tile in _tiles(grad):
                _to_gradient(grad[tile], self._temperature, tuple(column[tile] for column in columns))
        # The label's 1 - p comes from its log-prob, which keeps it exact where p is near 1.
        at_label = scores[0].exp() * (others + slope[0] * scores[0] if slope else others)
        at_label -= grad_scores[0] * scores[0].expm1()
        grad[torch.arange(len(grad), device=grad.device), self._labels] = at_label.to(grad.dtype)
        return [grad @ self._weight, grad.T @ self._hidden if weight else None, grad.sum(0) if bias else None]


class PartedLogits:
    """For log-probs alone on a CPU, whose products are twice as fast with a part of the vocabulary at a time.

    It keeps each logit's exponential. Each row's factor is applied to the far smaller hidden states, so the backward
    pass is products alone.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> None:
        self._hidden, self._weight, self._labels, self._temperature = hidden, weight, labels, temperature
        self._parts = [F.linear(hidden, part) for part in weight.split(_PART)]
        peaks = torch.stack([part.amax(1) for part in self._parts]).amax(0).float()[:, None]
        self._sums, self._chosen = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        for number, part in enumerate(self._parts):
            rows = (labels // _PART == number).nonzero()[:, 0]
            self._chosen[rows] = (part[rows, labels[rows] % _PART] - peaks[rows, 0]) / temperature
            for tile in slices(len(part), 2**17 // part.shape[1]):
                wide = part[tile].float().sub_(peaks[tile])
                wide = (wide if temperature == 1 else wide.div_(temperature)).exp_()
                self._sums[tile] += wide.sum(1)
                part[tile] = wide
            part[rows, labels[rows] % _PART] = 0

    def scores(self) -> Tensor:
        return (self._chosen - self._sums.log())[None]

    def gradients(self, scores: Tensor, grad_scores: Tensor, weight: bool, bias: bool) -> list[Tensor | None]:
        hidden, grad_scores = self._hidden, grad_scores[0, :, None] / self._temperature
        factor, at_label = -grad_scores / self._sums[:, None], -grad_scores * scores[0, :, None].expm1()
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        for part, block in zip(self._parts, self._weight.split(_PART), strict=True):
            grad_hidden += part @ block
        grad_hidden.mul_(factor).addcmul_(self._weight[self._labels], at_label)
        if weight:
            grad_weight, scaled = torch.empty_like(self._weight), (hidden * factor).to(hidden.dtype).T.contiguous()
            for part, block in zip(self._parts, grad_weight.split(_PART), strict=True):
                if block.dtype == torch.float32:
                    torch.mm(part.T, scaled.T, out=block)
                else:
                    block.copy_((scaled @ part).T)  # In bfloat16, a transposed left side takes twice as long.
            labels, places = self._labels.unique(return_inverse=True)
            sums = grad_weight[labels].float().index_add_(0, places, hidden * at_label)
            grad_weight[labels] = sums.to(hidden.dtype)
        return [grad_hidden, grad_weight, None]
