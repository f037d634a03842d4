"""Workers, the methods that they offer to a group, and the description of how many to build."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_controller.dispatch import Dispatch, Execute

_MARK = "_rl_registration"


class Worker:
    """One rank of a group. `rank` and `world_size` are set before `__init__` runs."""

    rank: int = 0
    world_size: int = 1

    def close(self) -> None:
        """Release what the worker holds. The group calls this once when it shuts down, also after a failure."""


@dataclass(frozen=True)
class Registration:
    """How a group calls one method."""

    dispatch_mode: Dispatch
    execute_mode: Execute
    blocking: bool
    is_async: bool


def register[F: Callable[..., Any]](
    dispatch_mode: Dispatch = Dispatch.ALL_TO_ALL, execute_mode: Execute = Execute.ALL, blocking: bool = True
) -> Callable[[F], F]:
    """Offer a worker's method on its group.

    With `blocking=False` the group's method returns a `Future`. For an `async def` method it returns a coroutine,
    whatever `blocking` is.
    """
    if not isinstance(dispatch_mode, Dispatch) or not isinstance(execute_mode, Execute):
        raise TypeError("write @register() or @register(dispatch_mode=Dispatch.NAME, execute_mode=Execute.NAME)")

    def mark(method: F) -> F:
        setattr(method, _MARK, Registration(dispatch_mode, execute_mode, blocking, inspect.iscoroutinefunction(method)))
        return method

    return mark


def registered_methods(cls: type[Worker]) -> dict[str, Registration]:
    members = inspect.getmembers(cls, inspect.isroutine)
    return {name: getattr(method, _MARK) for name, method in members if hasattr(method, _MARK)}


class ClassWithInitArgs:
    """A worker class and its constructor's arguments, to be built wherever the worker runs."""

    def __init__(self, cls: type[Worker], *args: Any, **kwargs: Any) -> None:
        if not (isinstance(cls, type) and issubclass(cls, Worker)):
            raise TypeError(f"{cls!r} is not a subclass of Worker")
        self.cls = cls
        self.args = args
        self.kwargs = kwargs

    def build(self, rank: int, world_size: int) -> Worker:
        """Construct the worker of one rank in this process."""
        # Two steps, so that the constructor can read its rank without having to pass anything to its base class.
        worker = self.cls.__new__(self.cls)
        worker.rank, worker.world_size = rank, world_size
        self.cls.__init__(worker, *self.args, **self.kwargs)
        return worker


class ResourcePool:
    """How many workers run on each node."""

    def __init__(self, process_on_nodes: Sequence[int]) -> None:
        if not process_on_nodes or min(process_on_nodes) < 1:
            raise ValueError(f"process_on_nodes must list at least 1 process for each node, not {process_on_nodes}")
        self.process_on_nodes = list(process_on_nodes)

    @property
    def world_size(self) -> int:
        return sum(self.process_on_nodes)
