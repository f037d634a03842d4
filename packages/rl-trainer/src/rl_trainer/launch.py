"""Carries a plan out: reserves its devices and starts its workers, inline or on Ray."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rl_config import Config, ConfigError
from rl_controller import ClassWithInitArgs, WorkerError, WorkerGroup, create_colocated_worker_cls
from rl_controller.models import Device
from rl_trainer.errors import TrainingError
from rl_trainer.planning.placement import Placement, device_settings
from rl_trainer.planning.plan import Plan
from rl_trainer.roles import Roles
from rl_trainer.trained import by_process
from rl_trainer.workers import EngineWorker, Neighbours, RolloutWorker

if TYPE_CHECKING:
    from rl_controller.ray import RayResourcePool


@contextlib.contextmanager
def start_roles(plan: Plan) -> Iterator[Roles]:
    """A worker's failure inside comes out as a `TrainingError`, or as the `ConfigError` that it was."""
    try:
        with contextlib.ExitStack() as stack:
            fused = by_process([model for model, _ in plan.engines])
            if plan.placement.colocated:
                fused[0].append("rollout")
            groups = (_inline if plan.placement.inline else _on_ray)(plan, fused, stack)
            views = {role: view for roles in fused for role, view in groups.pop(0).spawn(roles).items()}
            colocated = views.pop("rollout").subgroup(plan.placement.colocated) if "rollout" in views else None
            roles = Roles(views, colocated, groups)
            roles.connect()
            yield roles
    except WorkerError as error:
        if isinstance(error.__cause__, ConfigError):
            raise ConfigError(str(error.__cause__)) from error
        raise TrainingError(str(error)) from error


def _workers(
    plan: Plan, fused: list[list[str]], neighbours: Neighbours, marker: Path | None
) -> list[ClassWithInitArgs]:
    """Those on the training devices, and then a replica for each further device."""
    roles = {m.role: ClassWithInitArgs(EngineWorker, plan.config, m, neighbours, marker) for m, _ in plan.engines}
    roles["rollout"] = ClassWithInitArgs(RolloutWorker, plan.config, neighbours)
    training = [create_colocated_worker_cls({role: roles[role] for role in together}) for together in fused]
    return training + [roles["rollout"]] * len(plan.placement.separate)


def _inline(plan: Plan, fused: list[list[str]], stack: contextlib.ExitStack) -> list[WorkerGroup]:
    plan.check(Device.select(plan.config.cluster).kind)
    workers = _workers(plan, fused, Neighbours(), None)
    return [stack.enter_context(WorkerGroup(cls_with_init=worker)) for worker in workers]


def _on_ray(plan: Plan, fused: list[list[str]], stack: contextlib.ExitStack) -> list[WorkerGroup]:
    from rl_controller.ray import RayWorkerGroup

    # Each built-in engine accepts the same layouts on every kind of device, and Ray takes seconds to start.
    plan.check("cuda" if plan.config.cluster.device == "cuda" else "cpu")
    pools, neighbours = stack.enter_context(reserve(plan.config, plan.placement))
    pools = pools[:1] * len(fused) + pools[bool(fused) :]
    with _marker(plan) as marker:
        workers = _workers(plan, fused, neighbours, marker)
        return _at_once([partial(RayWorkerGroup, *pair) for pair in zip(pools, workers, strict=True)], stack)


@contextlib.contextmanager
def reserve(config: Config, placement: Placement) -> Iterator[tuple[list[RayResourcePool], Neighbours]]:
    """The placement's devices: a pool for the actor, if there is one, and then one for each other device."""
    from rl_controller.ray import RayResourcePool, split_resource_pool, start_ray

    cluster, total = config.cluster, placement.total_devices
    with _blaming(f"cluster.address={cluster.address}"):
        session = start_ray(cluster.address)
    with session as ray:
        gpus = 0 if cluster.device == "cpu" else max(node.gpus for node in ray.nodes)
        if cluster.device == "cuda" and not gpus and ray.own:
            raise ConfigError(f"cluster.device=cuda: the run wants {total} GPUs, and this machine has 0 available.")
        per_node = cluster.devices_per_node or gpus or (total if ray.own else max(node.cpus for node in ray.nodes))
        nodes = [len(node) for node in placement.nodes(max(per_node, 1))]
        processes = total if ray.own else nodes[0]
        busy = min(processes, max(len(placement.actor), len(placement.rollout)))
        neighbours = Neighbours(processes, busy, on_gpus=bool(gpus) or cluster.device == "cuda")
        with RayResourcePool(nodes, use_gpu=neighbours.on_gpus) as pool:
            with _blaming(device_settings(config)):
                pool.get_placement_groups()
            training = [len(placement.actor)] if placement.actor else []
            yield split_resource_pool(pool, training + [1] * (total - len(placement.actor))), neighbours


@contextlib.contextmanager
def _blaming(settings: str) -> Iterator[None]:
    """The controller knows its own arguments, but not the settings that they came from."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"With {settings}: {error}") from error


@contextlib.contextmanager
def _marker(plan: Plan) -> Iterator[Path | None]:
    """A new file in the run folder, which shows a worker whether it has that same folder."""
    if plan.engines:
        for left_by_a_kill in Path(str(plan.config.trainer.output_dir)).glob(".seen-*"):
            left_by_a_kill.unlink()
        with tempfile.NamedTemporaryFile(prefix=".seen-", dir=plan.config.trainer.output_dir) as file:
            yield Path(file.name)
    else:
        yield None


def _at_once(starts: list[Callable[[], WorkerGroup]], stack: contextlib.ExitStack) -> list[WorkerGroup]:
    """The first failure is raised without waiting for the others, which end when their devices are released."""
    threads = ThreadPoolExecutor(len(starts))
    futures = [threads.submit(start) for start in starts]
    threads.shutdown(wait=False)
    for future in as_completed(futures):
        stack.enter_context(future.result())
    return [future.result() for future in futures]
