"""Workers that the driver calls as one object."""

import asyncio
import concurrent.futures
import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Self

from rl_controller.dispatch import (
    Call,
    CustomDispatch,
    Execute,
    MeshDispatch,
    Split,
    split_call,
    split_custom,
    split_over_mesh,
)
from rl_controller.executor import Executor, InlineExecutor
from rl_controller.failure import Health
from rl_controller.fused import role_classes
from rl_controller.future import CallFuture, Future, Line, Sent, ready
from rl_controller.worker import ClassWithInitArgs, Registration, ResourcePool, registered_methods


class WorkerGroup:
    """Builds a worker for each process of the pool (one by default) and offers their registered methods as its own.

    Once a worker has raised, the state of the ranks is unknown, so the group refuses every further call. The views
    from `spawn` and `subgroup` share its workers, its order of calls, its failure and its shutdown.
    """

    def __init__(
        self,
        resource_pool: ResourcePool | None = None,
        cls_with_init: ClassWithInitArgs | None = None,
        *,
        executor: Callable[[Any, ClassWithInitArgs, Health], Executor] = InlineExecutor,
    ) -> None:
        if cls_with_init is None:
            raise TypeError("a WorkerGroup needs cls_with_init=ClassWithInitArgs(YourWorker, ...)")
        pool = resource_pool or ResourcePool([1])
        self._classes = role_classes(cls_with_init)
        self._methods = {role: registered_methods(cls) for role, cls in self._classes.items()}
        for role, cls in self._classes.items():
            if taken := [name for name in self._methods[role] if hasattr(type(self), name)]:
                raise ValueError(f"{cls.__name__}.{taken[0]} cannot be registered: the group has that name itself")
        self._role: str | None = None
        self._ranks = list(range(pool.world_size))
        self._mesh_places: dict[tuple[str | None, str, int], tuple[int, bool] | None] = {}
        self._health, self._line = Health(), Line()
        self._executor = executor(pool, cls_with_init, self._health)

    @property
    def world_size(self) -> int:
        return len(self._ranks)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Through vars(), because copy and pickle look for attributes on an object that has none yet.
        methods = self._methods[self._role] if "_role" in vars(self) else {}
        if name not in methods:
            hint = "; spawn() gives the views of its roles" if len(vars(self).get("_classes", ())) > 1 else ""
            raise AttributeError(
                f"the group has no method {name!r}; those marked with @register are {list(methods)}{hint}"
            )
        return partial(self._call_async if methods[name].is_async else self._call, name, methods[name])

    def spawn(self, prefix_set: Iterable[str]) -> dict[str, Self]:
        """A view of each of these roles of a group built from `create_colocated_worker_cls`."""
        views = {role: copy.copy(self) for role in prefix_set}
        for role, view in views.items():
            if role not in self._classes:
                raise ValueError(f"the group has no role {role!r}; its roles are {list(self._classes)[1:]}")
            view._role = role
        return views

    def subgroup(self, ranks: Sequence[int]) -> Self:
        """A view that calls only these ranks, in this order, as a group of that size."""
        if not ranks or len(set(ranks)) < len(ranks) or not all(0 <= rank < self.world_size for rank in ranks):
            raise ValueError(f"a subgroup needs distinct ranks from 0 to {self.world_size - 1}, not {list(ranks)}")
        view = copy.copy(self)
        view._ranks = [self._ranks[rank] for rank in ranks]
        return view

    def check(self) -> None:
        """Raise if a worker has died or a call has failed, here or in a linked group. It never waits."""
        self._health.check()

    def recover(self) -> bool:
        """Take calls again after a failure that the caller knows to have left the worker whole.

        Returns whether it can: only in the driver's process, where there is no other rank to be left waiting.
        """
        if not self._executor.remote:
            self._health.forget()
        return not self._executor.remote

    def link(self, *others: "WorkerGroup") -> None:
        """From now on, a failure of any of these groups is a failure of all, with the failing rank's error."""
        for other in others:
            self._health.link(other._health)

    def shutdown(self) -> None:
        """Close the workers. Doing so again has no effect."""
        if not self._health.closed:
            self._health.close()
            self._executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _call(self, name: str, how: Registration, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        if how.blocking and self._line.is_empty() and _arguments_ready(call):
            return self._send(name, how, call).value()
        future = self._start(name, how, call)
        return future.get() if how.blocking else future

    def _start(self, name: str, how: Registration, call: Call) -> CallFuture:
        admit = partial(self._admit, name)
        admit()
        if self._executor.remote and not (self._line.is_empty() and _arguments_ready(call)):
            if not how.blocking:
                call = call.map(lambda value: value if _futures_in(value) else self._executor.snapshot(value))
            return CallFuture(self._line.join(partial(self._send, name, how, call)), admit)
        sent = concurrent.futures.Future[Sent]()
        sent.set_result(self._send(name, how, call))
        return CallFuture(sent, admit)

    def _send(self, name: str, how: Registration, call: Call) -> Sent:
        calls, join = self._split(name, how, call)
        reply = self._executor.submit(self._role, name, dict(zip(self._ranks, calls, strict=False)), not how.blocking)
        return Sent(reply, join, self._executor.remote and not isinstance(how.dispatch_mode, CustomDispatch))

    async def _call_async(self, name: str, how: Registration, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        while not _arguments_ready(call):
            self._admit(name)
            await asyncio.sleep(0.005)
        calls, join = self._split(name, how, call)
        return join(await self._executor.run_async(self._role, name, dict(zip(self._ranks, calls, strict=False))))

    def _admit(self, name: str) -> None:
        self._health.admit(f"{self._classes[self._role].__name__}.{name}")

    def _split(self, name: str, how: Registration, given: Call) -> Split:
        mode, remote = how.dispatch_mode, self._executor.remote
        # The user's own dispatch function runs here, so it needs the values here.
        resolve = "_stand_in" if remote and not isinstance(mode, CustomDispatch) else "get"
        self._admit(name)
        call = given.map(lambda value: getattr(value, resolve)() if isinstance(value, Future) else value)
        if isinstance(mode, CustomDispatch):
            return split_custom(mode, how.execute_mode, self, call if how.materialize_futures else given)
        if how.execute_mode is Execute.RANK_ZERO:
            split = Split([call], itemgetter(0))
        elif isinstance(mode, MeshDispatch):
            split = split_over_mesh(mode.name, self._mesh(mode.name), call, copy=not remote)
        else:
            split = split_call(mode, call, self.world_size, copy=not remote)
        if how.materialize_futures:
            return split
        return Split([_as_futures(given, part) for part in split.calls], split.join)

    def _mesh(self, name: str) -> list[tuple[int, bool] | None]:
        keys = [(self._role, name, rank) for rank in self._ranks]
        if not all(map(self._mesh_places.get, keys)):
            reply = self._executor.submit(self._role, "_mesh_place", dict.fromkeys(self._ranks, Call((name,), {})))
            self._mesh_places.update(zip(keys, reply.values(), strict=True))
        return [self._mesh_places[key] for key in keys]


def _futures_in(value: Any) -> list[Future]:
    """The argument if it is a future, or else those that it lists."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Future)]


def _arguments_ready(call: Call) -> bool:
    return all(future.done() for value in call.values() for future in _futures_in(value))


def _as_futures(given: Call, part: Call) -> Call:
    """`part`, with a future of its argument wherever the caller gave one."""

    def wrap(original: Any, value: Any) -> Any:
        return ready(value) if isinstance(original, Future) else value

    kwargs = {name: wrap(given.kwargs[name], value) for name, value in part.kwargs.items()}
    return Call(tuple(map(wrap, given.args, part.args)), kwargs)
