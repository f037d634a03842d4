"""Workers, the methods that they offer to a group, and the description of how many to build."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from rl_config import ConfigError
from rl_controller.dispatch import CustomDispatch, Dispatch, Execute, MeshDispatch

_MARK = "_rl_registration"


class Worker:
    """One rank of a group. `rank` and `world_size` are set before `__init__` runs, which need not call this one."""

    rank: int = 0
    world_size: int = 1
    _fused_roles: Mapping[str, "Worker"] = MappingProxyType({})
    _mesh_places: Mapping[str, tuple[int, bool]] = MappingProxyType({})

    def __init__(self, cuda_visible_devices: None = None) -> None:
        if cuda_visible_devices is not None:
            raise ConfigError("cuda_visible_devices is not supported: the resource pool gives each worker its GPU")

    def close(self) -> None:
        """Release what the worker holds. The group calls this once when it shuts down."""

    def get_master_addr_port(self) -> tuple[str | None, str | None]:
        """Where the group's ranks meet for `torch.distributed`. An inline worker has no such place of its own."""
        return os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")

    def get_fused_worker_by_name(self, worker_name: str) -> "Worker | None":
        """The worker of another role in this process, or `None` if no such role has been built."""
        return self._fused_roles.get(worker_name)

    def _register_dispatch_collect_info(self, mesh_name: str, dp_rank: int, is_collect: bool) -> None:
        """Say which share of a call over this mesh the rank gets, and whether its result is the one to keep."""
        place = int(dp_rank), bool(is_collect)
        # The driver asks only once.
        if self._mesh_places.get(mesh_name, place) != place:
            raise ValueError(f"mesh {mesh_name!r} is registered already, as {self._mesh_places[mesh_name]}")
        self._mesh_places = {**self._mesh_places, mesh_name: place}

    def _mesh_place(self, mesh_name: str) -> tuple[int, bool] | None:
        return self._mesh_places.get(mesh_name)

    def _role_method(self, role: str | None, name: str) -> Any:
        return getattr(self if role is None else self._fused_roles[role], name)


@dataclass(frozen=True)
class Registration:
    """How a group calls one method."""

    dispatch_mode: Dispatch | MeshDispatch | CustomDispatch
    execute_mode: Execute = Execute.ALL
    blocking: bool = True
    materialize_futures: bool = True
    is_async: bool = False


def register[F: Callable[..., Any]](
    dispatch_mode: Dispatch | MeshDispatch | CustomDispatch | Mapping[str, Callable[..., Any]] = Dispatch.ALL_TO_ALL,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
    materialize_futures: bool = True,
) -> Callable[[F], F]:
    """Offer a worker's method on its group.

    With `blocking=False` the group's method returns a `Future`. For an `async def` method it returns a coroutine,
    whatever `blocking` is. With `materialize_futures=False` an argument that was a future arrives as one.
    """
    if isinstance(dispatch_mode, Mapping):
        if dispatch_mode.keys() != {"dispatch_fn", "collect_fn"}:
            raise TypeError(f"a dispatch mode has the keys dispatch_fn and collect_fn, not {list(dispatch_mode)}")
        dispatch_mode = CustomDispatch(**dispatch_mode)
    if not isinstance(dispatch_mode, Dispatch | MeshDispatch | CustomDispatch) or not isinstance(execute_mode, Execute):
        raise TypeError("write @register() or @register(dispatch_mode=Dispatch.NAME, execute_mode=Execute.NAME)")
    if dispatch_mode is Dispatch.RANK_ZERO:
        execute_mode = Execute.RANK_ZERO

    def mark(method: F) -> F:
        is_async = inspect.iscoroutinefunction(method)
        setattr(method, _MARK, Registration(dispatch_mode, execute_mode, blocking, materialize_futures, is_async))
        return method

    return mark


def registered_methods(cls: type[Worker]) -> dict[str, Registration]:
    members = inspect.getmembers(cls, inspect.isroutine)
    return {name: getattr(method, _MARK) for name, method in members if hasattr(method, _MARK)}


class ClassWithInitArgs:
    """A worker class and its constructor's arguments, to be built wherever the worker runs."""

    def __init__(self, cls: type[Worker], *args: Any, **kwargs: Any) -> None:
        # @ray.remote replaces a class with an object that remembers the class and the decorator's arguments.
        self.options: dict[str, Any] = dict(getattr(cls, "_default_options", {}))
        cls = getattr(cls, "__ray_actor_class__", cls)
        if not (isinstance(cls, type) and issubclass(cls, Worker)):
            raise TypeError(f"{cls!r} is not a subclass of Worker")
        self.cls = cls
        self.args = args
        self.kwargs = kwargs

    def build(self, rank: int, world_size: int, siblings: Mapping[str, Worker] | None = None) -> Worker:
        """Construct the worker of one rank in this process."""
        # Two steps, so that the constructor can read its rank without having to pass anything to its base class.
        worker = self.cls.__new__(self.cls)
        worker.rank, worker.world_size = rank, world_size
        if siblings is not None:
            worker._fused_roles = siblings
        self.cls.__init__(worker, *self.args, **self.kwargs)
        return worker


class ResourcePool:
    """How many workers run on each node. Up to `max_colocate_count` groups may share its devices.

    `n_gpus_per_node`, where given, is the most that a node may hold.
    """

    def __init__(
        self,
        process_on_nodes: Sequence[int] | None = None,
        max_colocate_count: int = 10,
        n_gpus_per_node: int | None = None,
    ) -> None:
        if process_on_nodes is not None and min(process_on_nodes, default=0) < 1:
            raise ConfigError(f"process_on_nodes must list at least 1 process for each node, not {process_on_nodes}")
        if not 1 <= max_colocate_count <= 10_000:
            raise ConfigError(f"max_colocate_count must be from 1 to 10000, not {max_colocate_count}")
        self.max_colocate_count, self.n_gpus_per_node = max_colocate_count, n_gpus_per_node
        self.process_on_nodes: list[int] = []
        for count in process_on_nodes or ():
            self.add_node(count)

    @property
    def world_size(self) -> int:
        return sum(self.process_on_nodes)

    @property
    def store(self) -> list[int]:
        return self.process_on_nodes

    def add_node(self, process_count: int) -> None:
        if process_count < 1:
            raise ConfigError(f"a node needs at least 1 process, not {process_count}")
        if self.n_gpus_per_node is not None and process_count > self.n_gpus_per_node:
            raise ConfigError(f"{process_count} processes don't fit a node with n_gpus_per_node={self.n_gpus_per_node}")
        self.process_on_nodes.append(process_count)

    def local_rank_list(self) -> list[int]:
        return [rank for count in self.process_on_nodes for rank in range(count)]

    def local_world_size_list(self) -> list[int]:
        return [count for count in self.process_on_nodes for _ in range(count)]
