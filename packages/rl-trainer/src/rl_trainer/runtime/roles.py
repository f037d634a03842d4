"""The running roles of a run: whose turn it is on shared devices, and the restart of replicas that are down."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_controller import WorkerGroup
from rl_controller.replicas import Replica, ReplicaSet
from rl_rollout import Request, SamplingParams
from rl_trainer.runtime.events import Events
from rl_trainer.runtime.sync import WeightSync

log = logging.getLogger(__name__)


@dataclass
class Served:
    """A model's replicas, and those among them that take turns on their devices."""

    replicas: ReplicaSet[Replica]
    shared: list[int]
    awake: bool = True

    async def sleep(self, keep_weights: bool = True) -> None:
        self.awake = False
        await self.replicas.each(lambda replica: replica.sleep(keep_weights), self.shared)

    async def wake(self) -> None:
        self.awake = True
        await self.replicas.each(lambda replica: replica.wake(), self.shared)


@dataclass
class Roles:
    events: Events
    engines: dict[str, WorkerGroup]
    """By role. A run that only samples has none."""
    sampler: Served | None
    rewards: list[Served]
    sync: WeightSync | None
    check_signals: Callable[[], None] = lambda: None
    version: int = 0
    has_unpublished_weights: bool = False
    """Whether the actor has changed since the sampler got its weights."""
    _devices: asyncio.Lock = field(default_factory=asyncio.Lock)
    _training_role: str | None = None
    """The engine that was called last, for as long as the engines have the devices."""
    _sampler_dropped_weights: bool = False

    def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Runs sampling or scoring to its end. Meanwhile replicas that go down are restarted."""

        def check() -> None:
            self._check()
            self.check_signals()

        def repair() -> Callable[[], None] | None:
            return self._reward_repair() or (
                self._mend_sampler if self.sampler and self.sampler.replicas.down else None
            )

        try:
            self.check_signals()
        except BaseException:
            work.close()
            raise
        result = self.events.wait(work, check, repair)
        for served in filter(None, [self.sampler, *self.rewards]):
            if not served.replicas.down:
                served.replicas.restarts.clear()
        return result

    def take_devices_for(self, role: str, keep_weights: bool = True) -> WorkerGroup:
        """Makes it this engine's turn, and returns it. Without `keep_weights`, a sampler there may drop its own."""
        if self._training_role is None:
            self._run(self._take_devices(keep_weights))
            self._sampler_dropped_weights = not keep_weights and bool(self.sampler and self.sampler.shared)
        elif self._training_role != role:
            self.engines[self._training_role].rest()
        self._training_role = role
        return self.engines[role]

    def publish(self, version: int, always: bool = False) -> None:
        """Gives the sampler the actor's weights as this version, unless it has them, and then its devices."""
        if always or self.has_unpublished_weights or version != self.version:
            self.take_devices_for("actor", keep_weights=False)
            self._send_weights(version)
        self.return_devices()

    def return_devices(self) -> None:
        """Makes it the sampler's turn."""
        if self._training_role is None:
            return
        if self._sampler_dropped_weights:
            self.take_devices_for("actor")
            self._send_weights(self.version)
        # The optimizer has left the device by now, and the weights leave last.
        self.engines[self._training_role].rest()
        self._training_role = None
        self._run(self._return_devices())

    def reward_model(self, index: int) -> "_RewardModel":
        return _RewardModel(self.rewards[index], self)

    def save(self, checkpoint: Path) -> None:
        for role in self._trained:
            self.engines[role].save(checkpoint / role)

    def load(self, checkpoint: Path, step: int) -> None:
        """Loads the roles that the checkpoint has, and publishes the actor."""
        for role in self._trained:
            if (checkpoint / role).is_dir():
                self.take_devices_for(role, keep_weights=False).load(checkpoint / role)
        self.publish(step, always=True)

    def checksums(self, folder: Path, names: Sequence[str]) -> dict[str, int]:
        """The CRC-32 of these files of a checkpoint. The actor's ranks read them, since all engines share its nodes."""
        shares = self.engines["actor"].checksums(folder, names)
        return {name: checksum for share in shares for name, checksum in share.items()}

    @property
    def _trained(self) -> list[str]:
        return [role for role in ("actor", "critic") if role in self.engines]

    async def _take_devices(self, keep_weights: bool = True) -> None:
        await self._devices.acquire()
        if self.sampler and self.sampler.shared:
            await self.sampler.replicas.pause()
            await self.sampler.sleep(keep_weights)

    async def _return_devices(self) -> None:
        if self.sampler:
            await self.sampler.wake()
            self.sampler.replicas.resume()
        self._devices.release()

    def _send_weights(self, version: int) -> None:
        self.version = version
        self.has_unpublished_weights = self._sampler_dropped_weights = False
        if not (self.sampler and self.sync):
            return
        replicas = self.sampler.replicas
        self._run(replicas.pause())
        self._run(replicas.each(lambda replica: replica.check()))
        if replicas.down:
            self.engines["actor"].rest()
            self._rejoin(replicas, self._restart(replicas))
        self.sync.send(replicas, version, self._run)

    def _mend_sampler(self) -> None:
        """The other replicas go on while one starts, and stop only for the sync that brings it up to date."""
        assert self.sampler
        replicas = self.sampler.replicas
        restarted = self._restart(replicas)
        if not self.sync:
            self._rejoin(replicas, restarted)
            return
        self.take_devices_for("actor", keep_weights=False)
        self._run(replicas.pause())
        self._rejoin(replicas, restarted)
        self.publish(self.version, always=True)

    def _reward_repair(self) -> Callable[[], None] | None:
        def mend() -> None:
            for served in self.rewards:
                if restarted := self._restart(served.replicas):
                    self._rejoin(served.replicas, restarted)
                    if not served.awake:
                        self._run(served.sleep())

        return mend if any(served.replicas.down for served in self.rewards) else None

    def _restart(self, replicas: ReplicaSet[Replica]) -> list[int]:
        down = dict(replicas.down)
        for index, error in down.items():
            cause = str(error).strip().splitlines() or [""]
            log.warning("Replica %d of %s is down, and is started again. %s", index, replicas.name, cause[0])
            replicas.restart(index)
        return list(down)

    def _rejoin(self, replicas: ReplicaSet[Replica], restarted: list[int]) -> None:
        self.events.wait(replicas.rejoin(restarted), self._check)

    def _run[T](self, work: Coroutine[Any, Any, T]) -> T:
        """A part of a turn, which no signal cuts short. A reward model may hold the devices, and need a restart."""
        return self.events.wait(work, self._check, self._reward_repair)

    def _check(self) -> None:
        for group in self.engines.values():
            group.check()


@dataclass(frozen=True)
class _RewardModel:
    """A reward model's replicas, as a `RewardLoop` calls them."""

    served: Served
    roles: Roles

    @property
    def shared(self) -> bool:
        return bool(self.served.shared)

    async def classify(self, ids: list[int]) -> list[float]:
        logits: list[float] = await self.served.replicas.serve(object(), ids)
        return logits

    async def generate(self, ids: list[int], max_new_tokens: int) -> list[int]:
        request = Request(ids, SamplingParams(max_new_tokens=max_new_tokens, temperature=0))
        return list((await self.served.replicas.serve(object(), request)).ids)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self.roles._take_devices()
        try:
            await self.served.wake()
            yield
        finally:
            await self.served.sleep()
            await self.roles._return_devices()
