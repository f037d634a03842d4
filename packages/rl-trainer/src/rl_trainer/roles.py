"""Starts the worker groups of a run, and moves weights between them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rl_config import Config
from rl_controller import ClassWithInitArgs, WorkerGroup
from rl_controller.models import CausalLM
from rl_rollout import Sampler
from rl_trainer.workers import PolicyWorker, RolloutWorker


@dataclass(frozen=True)
class Roles:
    actor: WorkerGroup
    reference: WorkerGroup | None
    """Always the initial model, also after a resume. There is none without a KL term."""
    sampler: Sampler

    def publish_weights(self, version: int) -> None:
        # The sampler runs the actor's own model, so only the version is news to it.
        self.sampler.load_weights(None, version)

    def save(self, checkpoint: Path) -> None:
        self.actor.save(checkpoint / "actor")

    def load(self, checkpoint: Path, step: int) -> None:
        self.actor.load(checkpoint / "actor")
        self.publish_weights(step)


@contextlib.contextmanager
def start_roles(config: Config) -> Iterator[Roles]:
    with contextlib.ExitStack() as stack:

        def policy(*, trainable: bool) -> WorkerGroup:
            worker = ClassWithInitArgs(PolicyWorker, config, trainable=trainable)
            return stack.enter_context(WorkerGroup(cls_with_init=worker))

        actor = policy(trainable=True)
        reference = policy(trainable=False) if config.algorithm.kl_coef else None
        yield Roles(actor, reference, stack.enter_context(start_sampler(config, actor.model())))


@contextlib.contextmanager
def start_sampler(config: Config, model: CausalLM | None = None) -> Iterator[Sampler]:
    with WorkerGroup(cls_with_init=ClassWithInitArgs(RolloutWorker, config, model)) as group:
        yield cast(Sampler, group)
