"""How the actor's weights reach the sampler's replicas, which are paused meanwhile."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rl_controller import Future, WorkerError, WorkerGroup
from rl_controller.replicas import ReplicaDown, ReplicaSet, ServedReplica
from rl_controller.transport import Source
from rl_rollout import SamplerServer

Run = Callable[[Coroutine[Any, Any, Any]], Any]


class WeightSync(Protocol):
    def send(self, replicas: ReplicaSet[Any], version: int, run: Run) -> None: ...


@dataclass
class StreamSync:
    """One pass over the weights serves all: a handoff on each of the actor's devices, and a broadcast to the others."""

    actor: WorkerGroup
    devices: dict[int, range]
    """Of each replica that isn't in the actor's own processes. The actor's devices are the first ones."""
    _connected: list[ServedReplica] = field(default_factory=list)

    def send(self, replicas: ReplicaSet[ServedReplica], version: int, run: Run) -> None:
        receivers = [replicas.replicas[index] for index in self.devices]
        if any(devices.start < self.actor.world_size for devices in self.devices.values()):
            # A sleeping replica takes the memory for its weights back as soon as it is asked to receive them.
            self.actor.empty_cache()
        if receivers != self._connected:
            self._connect(receivers, run)
        _transfer(self.actor.publish(version), [receiver.receive(version) for receiver in receivers], run)

    def _connect(self, receivers: list[ServedReplica], run: Run) -> None:
        sources: dict[int, Source] = {}
        for of_rank in self.actor.listen([device for devices in self.devices.values() for device in devices]):
            sources |= of_rank
        connecting = self.actor.connect()
        calls = []
        for receiver, devices in zip(receivers, self.devices.values(), strict=True):
            calls.append(receiver.connect([sources[device] for device in devices]))
        _transfer(connecting, calls, run)
        self._connected = receivers


def _transfer(sending: Future, receiving: list[Coroutine[Any, Any, None]], run: Run) -> None:
    """Waits for the replicas' calls, and then for the actor's."""

    async def receive() -> None:
        await asyncio.gather(*receiving)

    try:
        run(receive())
    except ReplicaDown as error:
        # The actor is left in a transfer that will never end, so it is lost too.
        raised = getattr(error.__cause__, "__cause__", None)
        cause = None if isinstance(raised, ReplicaDown) else raised
        raise WorkerError(f"A replica of rollout failed during a weight sync. {error}") from cause
    sending.get()


@dataclass
class FileSync:
    """For servers that we can't join. They must see the run folder."""

    actor: WorkerGroup
    folder: Path
    _sent: int = 0

    def send(self, replicas: ReplicaSet[SamplerServer], version: int, run: Run) -> None:
        # A new name each time, also for the same version: a server may still have the earlier files mapped or cached.
        self._sent += 1
        newest = self.folder / f"version-{version}-{self._sent}"
        self.actor.export(newest, master=False)
        run(replicas.each(lambda server: server.load(newest, version)))
        for earlier in set(self.folder.iterdir()) - {newest}:
            shutil.rmtree(earlier, ignore_errors=True)
