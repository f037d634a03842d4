"""The running roles of a run: whose turn it is on shared devices, and how weights move between them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rl_controller import WorkerGroup
from rl_rollout import Sampler
from rl_rollout.routed import RoutedSampler


@dataclass(frozen=True)
class Roles:
    engines: dict[str, WorkerGroup]
    """By role. A run that only samples has none."""
    colocated: WorkerGroup | None
    """The replicas in the actor's processes."""
    separate: list[WorkerGroup]
    """The replicas on devices of their own."""

    @cached_property
    def sampler(self) -> Sampler:
        beside = (
            [self.colocated.subgroup([rank]) for rank in range(self.colocated.world_size)] if self.colocated else []
        )
        return RoutedSampler([replica.exchange for replica in [*beside, *self.separate]])

    def connect(self) -> None:
        """Joins the actor and the separate replicas, for weights and in failure."""
        first, *others = *self.engines.values(), *self.separate
        first.link(*others)
        if self.engines and self.separate:
            address = first.listen(len(self.separate))
            joined = [
                replica.connect(address, index, len(self.separate)) for index, replica in enumerate(self.separate)
            ]
            first.connect()
            for future in joined:
                future.get()

    def check(self) -> None:
        """Raises if a worker has failed, though nobody is waiting for it."""
        for group in [*self.engines.values(), *self.separate]:
            group.check()

    def begin_training(self) -> None:
        if self.colocated:
            self.colocated.sleep()

    def publish_weights(self, version: int) -> None:
        """Ends training's turn. The optimizer has left the device by now, and the actor's weights leave last."""
        actor = self.engines["actor"]
        if self.colocated or self.separate:
            received = [replica.receive(version) for replica in self.separate]
            actor.publish(version)
            for future in received:
                future.get()
        actor.rest()

    def save(self, checkpoint: Path) -> None:
        for role in self._trained:
            self.engines[role].save(checkpoint / role)

    def load(self, checkpoint: Path, step: int) -> None:
        if self.engines:
            self.begin_training()
            for role in self._trained:
                self.engines[role].load(checkpoint / role)
            self.publish_weights(step)

    @property
    def _trained(self) -> list[str]:
        return [role for role in self.engines if role != "reference"]
