"""What a group knows about its own failure, and whom it tells."""

import re
import threading

_lock = threading.RLock()
_LOST_PEER = re.compile(
    r"connection (reset|closed)|broken pipe|gloo.*(read|write) error|nccl(remote|system)error", re.I
)


def tells_of_lost_peer(error: BaseException) -> bool:
    return bool(_LOST_PEER.search(repr(error)))


class WorkerError(RuntimeError):
    """A worker in another process raised or died. The message holds that rank's traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank

    @property
    def is_loss(self) -> bool:
        """Whether a process or a connection was lost, and no code is at fault. Then another try may go well."""
        return self.__cause__ is None or tells_of_lost_peer(self.__cause__)

    def _restated(self, preface: str = "") -> "WorkerError":
        """A copy to raise, since one exception object gathers the traceback of every place that raises it."""
        error = WorkerError(f"{preface}{self}", self.rank)
        error.__cause__ = self.__cause__
        return error


class Health:
    """The first failure among a group and those linked to it. Later ones often follow from it, and are dropped."""

    def __init__(self) -> None:
        self.failure: tuple[str, Exception] | None = None
        """The method that failed, and its error."""
        self.closed = False
        self._linked = {self}

    def fail(self, method: str, error: Exception) -> None:
        with _lock:
            for health in () if self.closed else self._linked:
                health.failure = health.failure or (method, error)

    def forget(self) -> None:
        with _lock:
            for health in self._linked:
                health.failure = None

    def link(self, other: "Health") -> None:
        with _lock:
            linked = {health for health in self._linked | other._linked if not health.closed}
            for health in linked:
                health._linked = linked
            if failure := self.failure or other.failure:
                self.fail(*failure)

    def close(self) -> None:
        with _lock:
            self.closed = True
            self._linked.discard(self)
            self._linked = set()
            # The traceback of an inline error would keep the worker's memory alive.
            if self.failure and not isinstance(self.failure[1], WorkerError):
                self.failure = None

    def check(self) -> None:
        if failure := self.failure:
            _, error = failure
            raise error._restated() if isinstance(error, WorkerError) else error

    def admit(self, call: str) -> None:
        """Refuse `call` if the group is shut down or has failed."""
        if self.closed:
            raise RuntimeError(f"cannot call {call}: the group is shut down")
        if failure := self.failure:
            method, error = failure
            if isinstance(error, WorkerError):
                raise error._restated(f"cannot call {call}, so build a new group: ")
            raise RuntimeError(
                f"cannot call {call}: the earlier call to {method} failed with {error!r}. Build a new group."
            ) from error
