"""Where a group's workers run."""

from collections.abc import Mapping
from typing import Any, Protocol

from rl_controller.dispatch import Call
from rl_controller.failure import Health
from rl_controller.worker import ClassWithInitArgs, ResourcePool


class Reply(Protocol):
    """The results of one call, one per rank that ran it."""

    def done(self) -> bool:
        """Whether the call has ended, well or badly."""

    def values(self) -> list[Any]:
        """Wait for the results, or raise the call's error."""

    def stand_ins(self) -> list[Any]:
        """References to the results, to pass as arguments on the same kind of executor. Needs `keep=True`."""


class Executor(Protocol):
    """Owns the workers of one group, and reports their failures to its `Health`. `calls` are keyed by rank."""

    remote: bool
    """Whether arguments and results are copied on their way."""

    def submit(self, role: str | None, method: str, calls: Mapping[int, Call], keep: bool = False) -> Reply:
        """Start a call. Each rank runs them in the order submitted. With `keep`, results stay where they are made."""

    async def run_async(self, role: str | None, method: str, calls: Mapping[int, Call]) -> list[Any]:
        """Run an `async def` method. Cancelling this cancels it on the workers."""

    def snapshot(self, value: Any) -> Any:
        """An argument as it is now, for a call that will be submitted later."""

    def shutdown(self) -> None:
        """Close the workers and let go of them."""


class _InlineReply:
    def __init__(self, value: Any = None, error: Exception | None = None) -> None:
        self._value, self._error = value, error

    def done(self) -> bool:
        return True

    def values(self) -> list[Any]:
        if self._error:
            raise self._error
        return [self._value]

    stand_ins = values


class InlineExecutor:
    """One worker in the driver's process, run on the caller's own thread and event loop."""

    remote = False

    def __init__(self, resource_pool: ResourcePool, cls_with_init: ClassWithInitArgs, health: Health) -> None:
        if resource_pool.world_size != 1:
            raise ValueError(
                "the inline executor runs one worker in the driver's process, "
                f"but process_on_nodes={resource_pool.process_on_nodes} asks for {resource_pool.world_size}"
            )
        self._health = health
        self._worker = cls_with_init.build(rank=0, world_size=1)

    def submit(self, role: str | None, method: str, calls: Mapping[int, Call], keep: bool = False) -> Reply:
        try:
            return _InlineReply(self._worker._role_method(role, method)(*calls[0].args, **calls[0].kwargs))
        except Exception as error:
            self._health.fail(method, error)
            return _InlineReply(error=error)

    async def run_async(self, role: str | None, method: str, calls: Mapping[int, Call]) -> list[Any]:
        try:
            return [await self._worker._role_method(role, method)(*calls[0].args, **calls[0].kwargs)]
        except Exception as error:
            self._health.fail(method, error)
            raise

    def snapshot(self, value: Any) -> Any:
        return value

    def shutdown(self) -> None:
        try:
            self._worker.close()
        finally:
            # The group may outlive its use, and the worker may hold a model.
            del self._worker
