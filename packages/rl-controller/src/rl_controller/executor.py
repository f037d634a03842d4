"""Where a group's workers run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rl_controller.dispatch import Call
from rl_controller.worker import ClassWithInitArgs, ResourcePool


class Executor(Protocol):
    """Owns the workers of one group. `calls[i]` is for rank i, and ranks beyond the end of `calls` sit out."""

    def submit(self, method: str, calls: Sequence[Call]) -> Callable[[], list[Any]]:
        """Start a call and return a function that waits for its results. Either may raise a rank's error."""

    async def run_async(self, method: str, calls: Sequence[Call]) -> list[Any]:
        """Run an `async def` method. Cancelling this cancels it on the workers."""

    def shutdown(self) -> None:
        """Close the workers and let go of them."""


class InlineExecutor:
    """One worker in the driver's process, run on the caller's own thread and event loop."""

    def __init__(self, resource_pool: ResourcePool, cls_with_init: ClassWithInitArgs) -> None:
        if resource_pool.world_size != 1:
            raise ValueError(
                "the inline executor runs one worker in the driver's process, "
                f"but process_on_nodes={resource_pool.process_on_nodes} asks for {resource_pool.world_size}"
            )
        self._worker = cls_with_init.build(rank=0, world_size=1)

    def submit(self, method: str, calls: Sequence[Call]) -> Callable[[], list[Any]]:
        ((args, kwargs),) = calls
        results = [getattr(self._worker, method)(*args, **kwargs)]
        return lambda: results

    async def run_async(self, method: str, calls: Sequence[Call]) -> list[Any]:
        ((args, kwargs),) = calls
        return [await getattr(self._worker, method)(*args, **kwargs)]

    def shutdown(self) -> None:
        try:
            self._worker.close()
        finally:
            # The group may outlive its use, and the worker may hold a model.
            del self._worker
