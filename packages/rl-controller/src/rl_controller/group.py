"""Workers that the driver calls as one object."""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, Self

from rl_controller.dispatch import Call, Execute, Split, split_call
from rl_controller.executor import Executor, InlineExecutor
from rl_controller.worker import ClassWithInitArgs, Registration, ResourcePool, registered_methods


class Future:
    """The result of a call registered with `blocking=False`. As an argument of another call it stands for its value."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        self._wait = cache(wait)

    def get(self) -> Any:
        """Wait for the result, or raise the call's error."""
        return self._wait()


class WorkerGroup:
    """Builds a worker for each process of the pool (one by default) and offers their registered methods as its own.

    Once a worker has raised, the state of the ranks is unknown, so the group refuses every further call.
    """

    def __init__(
        self,
        resource_pool: ResourcePool | None = None,
        cls_with_init: ClassWithInitArgs | None = None,
        *,
        executor: Callable[[ResourcePool, ClassWithInitArgs], Executor] = InlineExecutor,
    ) -> None:
        if cls_with_init is None:
            raise TypeError("a WorkerGroup needs cls_with_init=ClassWithInitArgs(YourWorker, ...)")
        self._pool = resource_pool or ResourcePool([1])
        self._worker_name = cls_with_init.cls.__name__
        self._methods = registered_methods(cls_with_init.cls)
        if taken := [name for name in self._methods if hasattr(type(self), name)]:
            raise ValueError(f"{self._worker_name}.{taken[0]} cannot be registered: the group has that name itself")
        self._failure: tuple[str, Exception] | None = None
        self._closed = False
        self._executor = executor(self._pool, cls_with_init)

    @property
    def world_size(self) -> int:
        return self._pool.world_size

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Through vars(), because copy and pickle look for attributes on an object that has none yet.
        methods = vars(self).get("_methods", {})
        if name not in methods:
            raise AttributeError(f"the group has no method {name!r}; those marked with @register are {list(methods)}")
        return partial(self._call_async if methods[name].is_async else self._call, name, methods[name])

    def shutdown(self) -> None:
        """Close the workers. Doing so again has no effect."""
        if not self._closed:
            self._closed = True
            # Its traceback would keep the worker's memory alive.
            self._failure = None
            self._executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _call(self, name: str, how: Registration, /, *args: Any, **kwargs: Any) -> Any:
        calls, join = self._prepare(name, how, Call(args, kwargs))
        try:
            wait = self._guard(name, partial(self._executor.submit, name, calls))
        except Exception as error:
            if how.blocking:
                raise
            # A future reports its error from get(), however early the executor learns of it.
            return Future(partial(_raise, error))
        if how.blocking:
            return join(self._guard(name, wait))
        return Future(lambda: join(self._guard(name, wait)))

    async def _call_async(self, name: str, how: Registration, /, *args: Any, **kwargs: Any) -> Any:
        calls, join = self._prepare(name, how, Call(args, kwargs))
        try:
            results = await self._executor.run_async(name, calls)
        except Exception as error:
            self._record(name, error)
            raise
        return join(results)

    def _prepare(self, name: str, how: Registration, call: Call) -> Split:
        if self._closed:
            raise RuntimeError(f"cannot call {self._worker_name}.{name}: the group is shut down")
        if self._failure:
            failed, error = self._failure
            raise RuntimeError(
                f"cannot call {self._worker_name}.{name}: the earlier call to {failed} failed with {error!r}. "
                "Build a new group."
            ) from error
        call = call.map(_resolve)
        if how.execute_mode is Execute.RANK_ZERO:
            return Split([call], itemgetter(0))
        return split_call(how.dispatch_mode, call, self.world_size)

    def _guard[T](self, name: str, action: Callable[[], T]) -> T:
        try:
            return action()
        except Exception as error:
            self._record(name, error)
            raise

    def _record(self, name: str, error: Exception) -> None:
        # The first failure is the cause; calls that were running beside it often fail because of it.
        if self._failure is None and not self._closed:
            self._failure = name, error


def _resolve(value: Any) -> Any:
    return value.get() if isinstance(value, Future) else value


def _raise(error: Exception) -> None:
    raise error
