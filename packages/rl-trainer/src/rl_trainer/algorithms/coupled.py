"""Losses that couple rows, such as a preference between two responses.

An engine's loss must be a sum over rows, because micro-batches and ranks part the rows of a group. Any other loss is
differentiated here, on the driver, by each token's log-prob. The engine then gets those derivatives as a linear loss,
which has the same gradient and is such a sum.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_controller import Batch
from rl_engines import LossFunction, TokenOutputs, checked_loss
from rl_trainer.sampling.experience import model_inputs

CoupledLoss = Callable[[Tensor, Batch], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]
"""Gives the loss of a whole batch, alone or with metrics, from its log-probs in the order of `flat("response_ids")`."""


def row_sums(values: Tensor, batch: Batch) -> Tensor:
    """For each row, the sum of `values` over the tokens that `loss_mask` marks. Of log-probs, that is the row's.

    `values` has one number for each token of `batch.flat("response_ids")`. The gradient flows through it.
    """
    count = len(batch.flat("response_ids"))
    if values.shape != (count,):
        raise ValueError(f"row_sums needs a value for each of the {count} response tokens, not {tuple(values.shape)}.")
    if "loss_mask" in batch:
        values = torch.where(batch.flat("loss_mask").bool(), values, 0)
    rows = torch.repeat_interleave(batch["response_ids"].offsets().diff(), output_size=count)
    # A long row's sum is large, and what a loss takes from it is often a small difference.
    return values.new_zeros(len(batch), dtype=torch.float64).index_add(0, rows, values.double()).to(values.dtype)


@dataclass(frozen=True)
class LinearLoss:
    """An engine's loss function: the sum of the log-probs, each times its value in the per-token column `column`."""

    column: str
    traceable = True

    def __call__(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor | float]]:
        return self.compute(outputs, self.inputs(batch))

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {"factors": batch.flat(self.column)}

    def compute(self, outputs: TokenOutputs, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor | float]]:
        return (outputs.logprobs * inputs["factors"].to(outputs.logprobs.dtype)).sum(), {}


def coupled_loss(batch: Batch, logprobs: Tensor, loss: CoupledLoss) -> tuple[Batch, LossFunction, dict[str, float]]:
    """A batch and an engine's loss function that have the gradient of `loss(logprobs, batch)`, under any cut.

    `logprobs` are the engine's for `batch`, with the weights that it has now. The third result holds `loss` and the
    metrics of `loss`. Log those, since the value of the engine's loss means nothing.
    """
    with torch.enable_grad():
        leaf = logprobs.detach().requires_grad_()
        result = loss(leaf, batch)
        value, metrics = checked_loss(result if isinstance(result, tuple) else (result, {}))
        (derivatives,) = torch.autograd.grad(value, leaf, materialize_grads=True, allow_unused=True)
    linear = model_inputs(batch).with_tokens(derivatives=derivatives)
    numbers = {name: float(torch.as_tensor(number).detach()) for name, number in {**metrics, "loss": value}.items()}
    return linear, LinearLoss("derivatives"), numbers
