"""Devices reserved on a Ray cluster."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, Self

import ray
from ray._private.state import state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rl_config import ConfigError
from rl_controller.future import POLL_SECONDS
from rl_controller.ray.session import Connection, live_nodes, start_ray
from rl_controller.worker import ResourcePool

log = logging.getLogger(__name__)

_BUSY_SECONDS = 20
_AUTOSCALER_SECONDS = 1800
_WARNING_SECONDS = 5


@dataclass(eq=False)
class Slot:
    """One device: a bundle of a placement group, and the worker groups that are on it."""

    connection: Connection
    group: PlacementGroup
    bundle: int
    node: dict[str, Any]
    has_gpu: bool
    room: int
    users: int = 0
    released: bool = False
    loss: str | None = None
    """The host or link of its pool that a `HostWatch` has found lost."""

    def options(self) -> dict[str, Any]:
        """What puts an actor on this device, leaving room for others."""
        share = 10_000 // self.room / 10_000  # Ray counts in ten-thousandths.
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        return {"num_cpus": share, "num_gpus": share if self.has_gpu else 0, "scheduling_strategy": strategy}


class RayResourcePool(ResourcePool):
    """Devices on a Ray cluster, reserved at first use. Each entry of `process_on_nodes` is a count on one node."""

    def __init__(
        self,
        process_on_nodes: Sequence[int] | None = None,
        use_gpu: bool = True,
        name_prefix: str | None = None,
        max_colocate_count: int = 10,
        detached: bool = False,
        accelerator_type: str | None = None,
    ) -> None:
        if detached:
            raise ConfigError("detached=True is not supported: devices are given back when the driver ends")
        self._slots: list[Slot] = []
        self._lock = threading.RLock()
        self._owner = True
        super().__init__(process_on_nodes, max_colocate_count)
        self.use_gpu, self.name_prefix, self.accelerator_type = use_gpu, name_prefix, accelerator_type

    def add_node(self, process_count: int) -> None:
        if self._slots:
            raise ConfigError("cannot add a node to a pool whose devices are reserved")
        super().add_node(process_count)

    def get_placement_groups(
        self, strategy: str = "STRICT_PACK", name: str | None = None, device_name: str = "cuda"
    ) -> list[PlacementGroup]:
        """Reserve the devices if need be, and return the placement group of each node, in rank order."""
        for key, value, only in ("strategy", strategy, "STRICT_PACK"), ("device_name", device_name, "cuda"):
            if value != only:
                raise ConfigError(f"{key}={value!r} is not supported, only {only!r}")
        return [group for group, _ in groupby(slot.group for slot in self._reserve(name))]

    def release(self) -> None:
        """Give the devices back, ending any worker on them. A split or merged pool has none of its own to give."""
        with self._lock:
            if self._owner and self._slots:
                slots, self._slots = self._slots, []
                for slot in slots:
                    slot.released = True
                slots[0].connection.cleanups.pop(self, None)
                _remove(slots[0].connection, list({slot.group.id: slot.group for slot in slots}.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _reserve(self, name: str | None = None) -> list[Slot]:
        with self._lock:
            if self._slots and (self._slots[0].released or not self._slots[0].connection.is_open()):
                self.release()
            if not self._slots:
                self._slots = self._place(name or self.name_prefix or "pool")
                self._slots[0].connection.cleanups[self] = self.release
            if any(slot.released or not slot.connection.is_open() for slot in self._slots):
                raise ConfigError("the pool that this one was made from has been released")
            return self._slots

    def _place(self, name: str) -> list[Slot]:
        counts = self.process_on_nodes
        if not counts:
            raise ConfigError("the pool is empty: give it process_on_nodes, or call add_node")
        session = start_ray()
        use_gpu = self.use_gpu
        if use_gpu and session.own and not any(node.gpus for node in session.nodes):
            log.warning("This machine has no GPU, so the %d workers of %s run on its CPUs.", sum(counts), counts)
            use_gpu = False
        bundle = {"CPU": 1.0} | ({"GPU": 1.0} if use_gpu else {})
        if kind := self.accelerator_type:
            bundle[kind if kind in ray.cluster_resources() else f"accelerator_type:{kind}"] = 0.001
        patience = _patience(counts, bundle)
        groups: dict[int, PlacementGroup] = {}
        try:
            # Largest first, so that a small one doesn't take room on the only node that holds a large one.
            for index in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
                label = f"{name}-{index}-{uuid.uuid4().hex[:8]}"
                groups[index] = ray.util.placement_group([bundle] * counts[index], "STRICT_PACK", name=label)
            _wait(list(groups.values()), patience, _shortage(counts, bundle, free=True))
            return self._in_order(session.connection, [groups[index] for index in sorted(groups)], use_gpu)
        except BaseException:
            _remove(session.connection, list(groups.values()))
            raise

    def _in_order(self, connection: Connection, groups: list[PlacementGroup], use_gpu: bool) -> list[Slot]:
        """The devices by node and GPU. A node's place in `process_on_nodes` keeps its size."""
        nodes = {node["NodeID"]: node for node in live_nodes()}
        parts = []
        for group, count in zip(groups, self.process_on_nodes, strict=True):
            node = nodes[ray.util.placement_group_table(group)["bundles_to_node_id"][0]]
            parts.append([Slot(connection, group, i, node, use_gpu, self.max_colocate_count) for i in range(count)])
        gpus = _gpu_numbers(parts) if use_gpu and self.world_size > 1 else {}
        parts = [sorted(part, key=lambda slot: gpus.get(slot, 0)) for part in parts]
        position = {node_id: index for index, node_id in enumerate(nodes)}
        parts.sort(key=lambda part: (position[part[0].node["NodeID"]], gpus.get(part[0], 0)))
        by_size = {size: iter([part for part in parts if len(part) == size]) for size in set(self.process_on_nodes)}
        return [slot for size in self.process_on_nodes for slot in next(by_size[size])]

    def _over(self, slots: list[Slot]) -> "RayResourcePool":
        counts = [len(list(part)) for _, part in groupby(slot.group.id for slot in slots)]
        pool = RayResourcePool(counts, self.use_gpu, self.name_prefix, self.max_colocate_count)
        pool._slots, pool._owner, pool.accelerator_type = slots, False, self.accelerator_type
        return pool


def split_resource_pool(resource_pool: RayResourcePool, split_size: int | Sequence[int]) -> list[RayResourcePool]:
    """Pools over consecutive devices of `resource_pool`: all of one size, or one for each size of a list."""
    total = resource_pool.world_size
    sizes = [split_size] * (total // max(split_size, 1)) if isinstance(split_size, int) else list(split_size)
    if sum(sizes) != total or min(sizes, default=0) < 1:
        raise ConfigError(f"split_size={split_size} does not divide the {total} devices of {resource_pool.store}")
    slots = resource_pool._reserve()
    return [resource_pool._over(slots[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]


def merge_resource_pool(rp1: RayResourcePool, rp2: RayResourcePool) -> RayResourcePool:
    """A pool over the devices of `rp1` and then those of `rp2`."""
    if rp1.use_gpu != rp2.use_gpu:
        raise ConfigError("cannot merge pools that differ in use_gpu")
    slots = rp1._reserve() + rp2._reserve()
    if len(set(slots)) < len(slots):
        raise ConfigError("cannot merge pools that have a device in common")
    return rp1._over(slots)


def _gpu_numbers(parts: list[list[Slot]]) -> dict[Slot, Any]:
    """The GPU behind each bundle, which only a process inside the bundle can learn."""

    # Nested, so that it travels by value and the process needn't import this package.
    def number() -> int | str:
        gpu = str(ray.get_gpu_ids()[0])
        return int(gpu) if gpu.isdigit() else gpu

    task, found = ray.remote(max_calls=0)(number), dict[Slot, Any]()
    # One bundle of each node at a time, so that a single process there answers for all.
    for index in range(max(map(len, parts))):
        slots = [part[index] for part in parts if index < len(part)]
        found.update(
            zip(slots, ray.get([task.options(**s.options()).remote() for s in slots], timeout=120), strict=True)
        )
    return found


def _patience(counts: list[int], bundle: dict[str, float]) -> float:
    """How long to wait for these devices. Raises if there is no point."""
    room = [min(int(node["Resources"].get(k, 0) / need) for k, need in bundle.items()) for node in live_nodes()]
    fits = sum(room) >= sum(counts) and all(
        sum(devices // size for devices in room) >= sum(count >= size for count in counts) for size in counts
    )
    limits, totals = state.get_max_resources_from_cluster_config() or {}, ray.cluster_resources()
    kinds = bundle.keys() & {"CPU", "GPU"}
    if all(limits.get(k, 0) >= sum(counts) for k in kinds) and any(limits[k] > totals.get(k, 0) for k in kinds):
        return _AUTOSCALER_SECONDS
    if not fits:
        raise ConfigError(f"the cluster is too small: {_shortage(counts, bundle, free=False)}")
    return _BUSY_SECONDS


def _shortage(counts: list[int], bundle: dict[str, float], *, free: bool) -> str:
    def amounts(resources: Any) -> str:
        return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"

    nodes = Counter(amounts(node["Resources"]) for node in live_nodes())
    available = ray.available_resources() if free else ray.cluster_resources()
    kinds = "".join(f" of {kind}" for kind in bundle.keys() - {"CPU", "GPU"})
    return (
        f"process_on_nodes={counts} wants {amounts({k: need * sum(counts) for k, need in bundle.items()})}{kinds}, "
        f"each entry on one node; available are {amounts(available)}"
        f" (nodes: {', '.join(f'{count} with {node}' for node, count in nodes.items())})"
    )


def _wait(groups: list[PlacementGroup], patience: float, shortage: str) -> None:
    start, warn_at = time.monotonic(), _WARNING_SECONDS
    while any(ray.util.placement_group_table(group)["state"] != "CREATED" for group in groups):
        waited = time.monotonic() - start
        if waited > patience:
            raise ConfigError(f"the cluster had no room within {patience} s: {shortage}")
        if waited > warn_at:
            log.warning("Waiting up to %d s for room on the cluster: %s", patience - waited, shortage)
            warn_at += 60
        time.sleep(min(POLL_SECONDS, 0.005 + waited))


def _remove(connection: Connection, groups: list[PlacementGroup]) -> None:
    with connection.held() as is_open:
        if is_open:
            for group in groups:
                ray.util.remove_placement_group(group)
