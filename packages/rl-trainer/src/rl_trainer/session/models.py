"""The actor, critic, reference and teacher as a loop calls them, on any engine and layout."""

import logging
import math
from collections import Counter

from torch import Tensor

from rl_config import OptimizerConfig, critic_settings, has_reference
from rl_controller import Batch
from rl_engines import LossFunction, learning_rate
from rl_trainer.algorithms.coupled import CoupledLoss, coupled_loss
from rl_trainer.errors import LoopError
from rl_trainer.sampling.experience import DRIVER_COLUMNS, model_inputs, without_routes
from rl_trainer.session.lifecycle import Lifecycle

log = logging.getLogger(__name__)


class FrozenModel:
    """A model that scores batches."""

    def __init__(self, _lifecycle: Lifecycle, _role: str, **_options: bool) -> None:
        self._lifecycle, self._role, self._options = _lifecycle, _role, _options

    def score(self, batch: Batch) -> Tensor:
        """Each response token's log-prob, or from the critic its value, in the order of `batch.flat("response_ids")`.

        A token whose `loss_mask` is false has 0.
        """
        return self._scored(batch).flat("scores")

    def _scored(self, batch: Batch, **options: bool) -> Batch:
        inputs = model_inputs(self._for_engine(batch))
        with self._lifecycle.calling(self._role) as engine:
            scored: Batch = engine.score(inputs, **self._options, **options)
        return scored

    def _for_engine(self, batch: Batch) -> Batch:
        """A batch's routes are the policy's. Any other model chooses its own experts, as does a LoRA's base."""
        is_policy = self._role == "actor" and self._options.get("adapter", True)
        return _checked(batch) if is_policy else without_routes(_checked(batch))


class TrainableModel(FrozenModel):
    """A model that scores batches, and is updated on them."""

    def __init__(self, _lifecycle: Lifecycle, _role: str, _optimizer: OptimizerConfig, _first_step: int = 1) -> None:
        super().__init__(_lifecycle, _role)
        self._optimizer, self._first_step = _optimizer, _first_step

    def with_routes(self, batch: Batch, name: str) -> Batch:
        """The batch with its log-probs as the column `name`, and the experts that an update on it is to use."""
        scored = self._scored(without_routes(_checked(batch)), routes=True).rename("scores", name)
        return batch.with_columns(**{key: scored[key] for key in map(str, scored.batch.keys())})

    def update(
        self, batch: Batch, loss: LossFunction, *, lr: float | None = None, entropy: bool = False
    ) -> dict[str, float]:
        """One optimizer update. Returns the sums of the loss function's metrics, with `loss`, `grad_norm` and `lr`.

        Args:
            batch: With any columns that the loss reads. An empty one changes nothing.
            loss: `loss(outputs, part)` gives a part's share of the loss, and of any metrics. The engine cuts the batch
                as it likes and adds the shares up, so the loss must be a sum over rows.
            lr: The rate. None: the schedule's for this step.
            entropy: Whether the loss reads `outputs.entropy`.
        """
        lifecycle = self._lifecycle
        step = lifecycle.current_step("update")
        if not callable(loss):
            raise LoopError(f"`loss` must be a function of (outputs, batch), not a {type(loss).__name__}.")
        if lr is None:
            skipped = self._first_step - 1
            lr = learning_rate(self._optimizer, max(step.number - skipped, 1), lifecycle.config.trainer.steps - skipped)
        elif not 0 <= lr < math.inf:
            raise LoopError(f"`lr` must be a finite number of at least 0, not {lr}.")
        batch = self._for_engine(batch).select(non_tensor_batch_keys=batch.non_tensor_batch.keys() - DRIVER_COLUMNS)

        totals: Counter[str] = Counter(loss=0)
        with lifecycle.calling(self._role) as engine:
            if len(batch):
                for share in engine.forward_backward(batch, loss, entropy):
                    totals.update(share)
            lifecycle.before_optimizer_step(self._role, batch)
            norm = engine.optimizer_step(lr)[0]
        if not math.isfinite(norm):
            log.warning("In the %s's step %d a gradient was not finite, and was not applied.", self._role, step.number)
        metrics = {**totals, "grad_norm": norm, "lr": lr}
        step.updates.setdefault(self._role, []).append(metrics)
        return dict(metrics)

    def keeps_groups_whole(self, batch: Batch) -> bool:
        """Whether each group of the batch fits a micro-batch.

        If so, set `batch.meta_info["whole_groups"] = True`, and the loss of `update` sees only whole groups.
        """
        lengths = zip(_checked(batch).lengths("prompt_ids"), batch.lengths("response_ids"), strict=True)
        rows, tokens = max(map(len, batch.groups()), default=0), max(map(sum, lengths), default=0)
        with self._lifecycle.calling(self._role) as engine:
            return bool(engine.keeps_whole(rows, tokens))

    def update_coupled(self, batch: Batch, loss: CoupledLoss, *, lr: float | None = None) -> dict[str, float]:
        """Like `update`, for a loss that couples rows, as DPO's does. It costs one more forward pass.

        `loss(scores, batch)` is called once, in this process, with what `score` gives for the whole batch.
        """
        if not len(_checked(batch)):
            return self.update(batch, lambda outputs, _: (outputs.logprobs.sum(), {}), lr=lr)
        linearized, linear_loss, metrics = coupled_loss(batch, self.score(batch), loss)
        linear = self.update(linearized, linear_loss, lr=lr)
        # The linear loss has the right gradient, but its value means nothing.
        self._lifecycle.current_step("update").updates[self._role][-1]["loss"] = metrics["loss"]
        return linear | metrics


def models_of(lifecycle: Lifecycle) -> dict[str, FrozenModel]:
    """By role, those that the run has."""
    config, engines = lifecycle.config, lifecycle.roles.engines
    models = {role: FrozenModel(lifecycle, role) for role in engines}
    if "actor" in engines:
        # The actor's schedule begins when the critic's warm-up is over.
        models["actor"] = TrainableModel(lifecycle, "actor", config.actor.optimizer, config.critic.warmup_steps + 1)
        if has_reference(config) and "reference" not in engines:
            models["reference"] = FrozenModel(lifecycle, "actor", adapter=False)
    if "critic" in engines:
        models["critic"] = TrainableModel(lifecycle, "critic", critic_settings(config)[1].optimizer)
    return models


def _checked(batch: Batch) -> Batch:
    if not isinstance(batch, Batch):
        raise LoopError(f"A model takes a Batch, as `session.sample` gives, not a {type(batch).__name__}.")
    for name in ("prompt_ids", "response_ids"):
        if name not in batch:
            raise LoopError(f"A batch for a model needs the column {name!r}.")
    return batch
