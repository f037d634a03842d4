"""`Session`: what a training loop is given. Importing this loads nothing heavy."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rl_trainer.errors import LoopError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_controller import Batch
    from rl_trainer.session.lifecycle import Lifecycle
    from rl_trainer.session.models import FrozenModel, TrainableModel

Loop = Callable[["Session"], object]
"""A training loop. After a lost worker it is called again, with a session that starts from the last checkpoint."""

_ABSENT = {
    "actor": "trainer.mode=rollout_only loads no model to train.",
    "reference": "Set algorithm.reference=true to load the initial model as that.",
    "critic": "Set algorithm.name=ppo to load one.",
    "teacher": "Name one with algorithm.teacher.",
}


class Session:
    """A run's models, samples and steps, on whichever engines, sampler and devices its config names.

    Attributes:
        config: The run's settings, with what was chosen for each `auto`.
        state: The loop's own values, which each checkpoint holds. They must be what JSON can hold.
    """

    def __init__(self, _lifecycle: Lifecycle, _models: Mapping[str, FrozenModel]) -> None:
        self._lifecycle, self._models = _lifecycle, _models
        self.config = _lifecycle.config

    @property
    def state(self) -> dict[str, Any]:
        return self._lifecycle.saver.state

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._lifecycle.vocabulary.tokenizer

    @property
    def actor(self) -> TrainableModel:
        """The policy."""
        actor: TrainableModel = self._model("actor")
        return actor

    @property
    def critic(self) -> TrainableModel:
        """The value model."""
        critic: TrainableModel = self._model("critic")
        return critic

    @property
    def reference(self) -> FrozenModel:
        """The policy as `model.path` has it."""
        reference: FrozenModel = self._model("reference")
        return reference

    @property
    def teacher(self) -> FrozenModel:
        teacher: FrozenModel = self._model("teacher")
        return teacher

    def steps(self, validate: Callable[[int], Mapping[str, Any]] | None = None) -> Iterator[int]:
        """The numbers of the steps that are left. Between them it publishes, logs, validates, saves and heeds signals.

        Args:
            validate: Is called with the step whenever a validation is due, and returns further `val/...` metrics.
        """
        if validate is None:
            return self._lifecycle.steps(None)
        return self._lifecycle.steps(lambda step: _validation_metrics(validate(step)))

    def sample(
        self,
        step: int,
        prompts: Iterable[str | Mapping[str, Any] | list[dict[str, Any]]] | None = None,
        *,
        samples: int | None = None,
        score: bool = True,
    ) -> Batch:
        """Samples a group for each of the step's prompts, and scores it.

        Args:
            step: The step that `steps` has just given.
            prompts: Texts, lists of messages or rows, in the place of the step's share of `data.train`.
            samples: With `prompts`: how many for each, in the place of `rollout.samples_per_prompt`.
            score: With `prompts`: false calls no reward, and the batch has no `reward`.
        """
        lifecycle = self._lifecycle
        lifecycle.check_step(step, "sample")
        if prompts is None and (samples is not None or not score):
            raise LoopError("`samples` and `score` are for prompts that you give. The data's follow the config.")
        if samples is not None and samples < 1:
            raise LoopError(f"`samples` must be at least 1, not {samples}.")
        if isinstance(prompts, str | Mapping):
            raise LoopError("`prompts` must be a list, also if there is one prompt.")
        return lifecycle.sample(step, None if prompts is None else list(prompts), samples, score)

    def rows(self, step: int) -> Batch:
        """The step's share of `data.train`, whose rows hold their responses. It needs `algorithm.name=sft` or `dpo`."""
        self._lifecycle.check_step(step, "rows")
        return self._lifecycle.feed.rows(step)

    def validation_rows(self) -> Iterator[Batch]:
        """All of `data.val` in the same form, in batches of a step's size."""
        return self._lifecycle.feed.validation_rows()

    def publish(self) -> None:
        """Sends the actor's weights to the sampler, and gives it back the devices that they share."""
        self._lifecycle.publish()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Adds numbers to the step's line of `metrics.jsonl`. The loggers, the callbacks and the report get them."""
        self._lifecycle.log(_numbers(metrics, "session.log"))

    def _model(self, role: str) -> Any:
        if role not in self._models:
            raise LoopError(f"This run has no {role}. {_ABSENT[role]}")
        return self._models[role]


def _validation_metrics(given: Mapping[str, Any]) -> dict[str, float]:
    metrics = _numbers(given, "validate")
    for name in metrics:
        if not name.startswith("val/"):
            raise LoopError(f"validate: the name of a validation's metric begins with val/, so write val/{name}.")
    return metrics


def _numbers(given: Mapping[str, Any], caller: str) -> dict[str, float]:
    """Metrics as plain numbers. They may come as tensors or arrays of one element."""
    if not isinstance(given, Mapping):
        raise LoopError(f"{caller}: metrics are a dict from names to numbers, not a {type(given).__name__}.")
    metrics: dict[str, float] = {}
    for name, value in given.items():
        if not isinstance(name, str) or name == "step":
            raise LoopError(f"{caller}: {name!r} can't name a metric. Choose another text.")
        if hasattr(value, "shape") and all(size == 1 for size in value.shape):
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise LoopError(f"{caller}: {name!r} must be one number, not a {type(value).__name__}. Log its mean, say.")
        metrics[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
    return metrics
