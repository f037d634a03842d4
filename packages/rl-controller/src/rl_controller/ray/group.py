"""The worker group whose ranks are Ray actors."""

import weakref
from functools import partial
from typing import Any, cast

from rl_config import ConfigError
from rl_controller.dispatch import Call, Dispatch, Execute
from rl_controller.group import WorkerGroup
from rl_controller.ray.executor import RayExecutor
from rl_controller.ray.pool import RayResourcePool
from rl_controller.ray.reply import RayReply
from rl_controller.worker import ClassWithInitArgs, Registration


class RayClassWithInitArgs(ClassWithInitArgs):
    """A worker class, with or without `@ray.remote`, and its constructor's arguments."""


class _Lifeline:
    """An object that a group, its views and its futures hold. When it is collected, the workers are shut down."""


class RayWorkerGroup(WorkerGroup):
    """One process on each device of the pool. A failure of any rank kills them all and raises `WorkerError`."""

    _executor: RayExecutor

    def __init__(
        self,
        resource_pool: RayResourcePool | None = None,
        ray_cls_with_init: ClassWithInitArgs | None = None,
        bin_pack: bool = True,
        name_prefix: str | None = None,
        detached: bool = False,
        worker_names: None = None,
        worker_handles: None = None,
        ray_wait_register_center_timeout: float = 300,
        **kwargs: Any,
    ) -> None:
        given = {"bin_pack": bin_pack, "detached": detached, "worker_names": worker_names}
        only = {"bin_pack": True, "detached": False, "device_name": "cuda"}
        for name, value in (given | {"worker_handles": worker_handles} | kwargs).items():
            if value != only.get(name):
                raise ConfigError(f"RayWorkerGroup does not support {name}={value!r}")
        if not isinstance(resource_pool, RayResourcePool) or not isinstance(ray_cls_with_init, ClassWithInitArgs):
            raise TypeError("a RayWorkerGroup needs a RayResourcePool and a RayClassWithInitArgs")
        executor = partial(RayExecutor, name=name_prefix, timeout=ray_wait_register_center_timeout)
        super().__init__(resource_pool, ray_cls_with_init, executor=executor)
        self._lifeline = _Lifeline()
        weakref.finalize(self._lifeline, setattr, self._executor, "abandoned", True).atexit = False

    @property
    def workers(self) -> list[Any]:
        """The actor handle of each rank's process, as `ray.kill` takes it. Methods are called through the group."""
        return [self._executor.actors[rank] for rank in self._ranks]

    @property
    def worker_names(self) -> list[str]:
        return [self._executor.names[rank] for rank in self._ranks]

    @property
    def master_address(self) -> str:
        return self._executor.master_address

    @property
    def master_port(self) -> str:
        return self._executor.master_port

    def execute_all_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call any method, registered or not, as `Dispatch.ALL_TO_ALL` does."""
        return cast(list[Any], self._call(method_name, Registration(Dispatch.ALL_TO_ALL), *args, **kwargs))

    def execute_all_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """As `execute_all_sync`, but returns each rank's `ObjectRef` without waiting."""
        return self._references(method_name, Execute.ALL, Call(args, kwargs))

    def execute_rank_zero_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(method_name, Registration(Dispatch.ALL_TO_ALL, Execute.RANK_ZERO), *args, **kwargs)

    def execute_rank_zero_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._references(method_name, Execute.RANK_ZERO, Call(args, kwargs))[0]

    execute_all = execute_all_async
    execute_rank_zero = execute_rank_zero_async

    def _references(self, name: str, execute: Execute, call: Call) -> list[Any]:
        future = self._start(name, Registration(Dispatch.ALL_TO_ALL, execute, blocking=False), call)
        return list(cast(RayReply, future._wait_until_sent().reply).references)
