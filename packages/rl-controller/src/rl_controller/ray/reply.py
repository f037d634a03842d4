"""The results of a call to Ray actors, as they come in."""

import concurrent.futures
import contextlib
import time
from typing import Any

import ray

from rl_controller.future import POLL_SECONDS, wait_for
from rl_controller.ray import wire
from rl_controller.ray.session import Connection
from rl_controller.remote import stand_in


class RayReply:
    """One call on its ranks."""

    def __init__(self, connection: Connection, role: str | None, method: str, ranks: list[int]) -> None:
        self.connection, self.role, self.method, self.ranks = connection, role, method, ranks
        self.numbers: dict[int, int] = {}
        self.answers: dict[int, Any] = {}
        self.references: list[Any] = []
        """With `keep`, each rank's result in the object store."""
        self.outcome = concurrent.futures.Future[None]()
        self.outcome.set_running_or_notify_cancel()

    def end(self, error: Exception | None = None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(None)

    def done(self) -> bool:
        return self.outcome.done()

    def ends_by(self, deadline: float) -> bool:
        while not self.done() and time.monotonic() < deadline:
            concurrent.futures.wait([self.outcome], POLL_SECONDS)
        return self.done()

    def values(self) -> list[Any]:
        wait_for(self.outcome)
        if not self.references:
            return [wire.unpack(self.answers.pop(rank), only_reader=True) for rank in self.ranks]
        if not self.connection.is_open():
            raise RuntimeError(f"the result of {self.method} is gone: Ray has been shut down")
        return list(ray.get(self.references))

    def stand_ins(self) -> list[Any]:
        wait_for(self.outcome)
        pairs = zip(self.ranks, self.references, strict=True)
        return [stand_in(wire.unpack(self.answers[rank]), wire.fetch, reference) for rank, reference in pairs]
