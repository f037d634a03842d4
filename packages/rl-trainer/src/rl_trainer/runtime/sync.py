"""How the actor's weights reach the sampler's replicas, which are paused meanwhile."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rl_controller import Future, WorkerError, WorkerGroup
from rl_controller.replicas import ReplicaDown, ReplicaSet, ServedReplica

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

    def send(self, replicas: ReplicaSet[Any], version: int, run: Run) -> None:
        receivers: list[ServedReplica] = [replicas.replicas[index] for index in self.devices]

        def together(sending: Future, method: str, arguments: list[Any]) -> None:
            async def receive() -> None:
                await asyncio.gather(*(one.call(method, own) for one, own in zip(receivers, arguments, strict=True)))

            try:
                run(receive())
            except ReplicaDown as error:
                # The actor is left in a transfer that will never end, so it is lost too.
                raised = getattr(error.__cause__, "__cause__", None)
                cause = None if isinstance(raised, ReplicaDown) else raised
                raise WorkerError(f"A replica of rollout failed during a weight sync. {error}") from cause
            sending.get()

        if receivers != self._connected:
            wanted = [device for own in self.devices.values() for device in own]
            sources = {device: source for part in self.actor.listen(wanted) for device, source in part.items()}
            together(self.actor.connect(), "connect", [[sources[at] for at in own] for own in self.devices.values()])
            self._connected = receivers
        together(self.actor.publish(version), "receive", [version] * len(receivers))


@dataclass
class FileSync:
    """For servers that we can't join. They must see the run folder."""

    actor: WorkerGroup
    folder: Path

    def send(self, replicas: ReplicaSet[Any], version: int, run: Run) -> None:
        # A new name each time, since a server may still have the earlier files mapped or cached.
        own = self.folder / f"version-{version}"
        self.actor.export(own, master=False)
        run(replicas.each(lambda server: server.load(own, version)))
        for earlier in set(self.folder.iterdir()) - {own}:
            shutil.rmtree(earlier, ignore_errors=True)
