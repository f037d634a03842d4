"""Carries a plan out: reserves its devices and starts its workers, inline or on Ray."""

from __future__ import annotations

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from rl_config import Config, ConfigError, Serving, require
from rl_config.support.threads import sharing_cores
from rl_controller import ClassWithInitArgs, WorkerError, WorkerGroup, create_colocated_worker_cls
from rl_controller.models import Device, load_tokenizer
from rl_controller.replicas import Replica, ReplicaDown, ReplicaSet, ServedReplica
from rl_rollout import SamplerRegistry, SamplerServer
from rl_trainer.errors import TrainingError, WorkerLost
from rl_trainer.planning.placement import Placement, device_settings
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.trained import by_process
from rl_trainer.runtime.events import Events
from rl_trainer.runtime.hosts import check_hosts
from rl_trainer.runtime.roles import Roles, Served
from rl_trainer.runtime.serving import replica_worker
from rl_trainer.runtime.sync import FileSync, StreamSync, WeightSync
from rl_trainer.runtime.workers import EngineWorker, Neighbours

if TYPE_CHECKING:
    from rl_controller.ray import HostWatch, RayResourcePool

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


@contextlib.contextmanager
def start_roles(plan: Plan, after_loss: bool = False) -> Iterator[Roles]:
    """A worker's failure inside comes out as a `TrainingError`, or as the `ConfigError` that it was.

    With `after_loss`, it waits for a cluster that can't hold the run just now.
    """
    try:
        with contextlib.ExitStack() as stack:
            yield _start(plan, stack, after_loss)
    except WorkerError as error:
        if isinstance(error.__cause__, ConfigError):
            raise ConfigError(str(error.__cause__)) from error
        raise (WorkerLost if error.is_loss else TrainingError)(str(error)) from error
    except ReplicaDown as error:
        raise TrainingError(str(error)) from error


def _start(plan: Plan, stack: contextlib.ExitStack, after_loss: bool) -> Roles:
    config, placement = plan.config, plan.placement
    for serving in placement.servings:
        SamplerRegistry.check(serving)
    servers = _join_servers(plan, placement.external) if placement.external else None
    if placement.inline:
        plan.check(kind := Device.select(config.cluster).kind)
        if kind == "cpu":
            stack.enter_context(sharing_cores(torch.get_num_threads()))
        launcher = _Launcher(plan, stack, None, Neighbours(config.cluster))
    else:
        # Each built-in engine accepts the same layouts on every kind of device, and Ray takes seconds to start.
        plan.check("cuda" if config.cluster.device == "cuda" else "cpu")
        launcher = _Launcher(plan, stack, *stack.enter_context(_sound_devices(plan, after_loss)))
    engines = launcher.start_engines()
    fused = engines.pop("rollout", None)
    stack.callback((events := Events()).close)

    # What shares a device starts only when the others on it have made room.
    rewards = []
    for serving in placement.servings:
        if serving.name != "rollout":
            rewards.append(launcher.serve(serving))
            events.wait(rewards[-1].sleep(), lambda: None)
    sampler = None
    sync: WeightSync | None = None
    actor = engines.get("actor")
    if servers:
        sampler = Served(servers, [])
        stack.callback(servers.close)
        if actor:
            sync = FileSync(actor, folder := Path(str(config.trainer.output_dir), ".weights"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
    elif placement.sampler:
        sampler = launcher.serve(placement.sampler, fused)
        apart = list(enumerate(placement.replicas["rollout"]))[len(placement.fused) :]
        sync = StreamSync(actor, dict(apart)) if actor else None

    roles = Roles(events, engines, sampler, rewards, sync)
    if isinstance(sync, FileSync):
        # The servers may hold the weights of an earlier run.
        roles.publish(0, always=True)
    return roles


def _join_servers(plan: Plan, sampler: Serving) -> ReplicaSet[Replica]:
    config, rollout = plan.config, plan.config.rollout
    require(config, "rollout.urls")
    backend = SamplerRegistry.get_sampler_cls(sampler.backend)
    assert issubclass(backend, SamplerServer)
    join = partial(
        backend,
        config=rollout,
        model=config.model,
        tokenizer=load_tokenizer(config.model),
        updates=bool(plan.engines),
    )
    servers = list(map(join, rollout.urls))

    def await_restart(index: int) -> SamplerServer:
        servers[index].wait_until_up()
        return join(rollout.urls[index])

    return ReplicaSet("rollout", servers, await_restart, rollout.max_restarts)


@dataclass
class _Launcher:
    plan: Plan
    stack: contextlib.ExitStack
    pool_of: Callable[[range], RayResourcePool] | None
    neighbours: Neighbours

    def start_engines(self) -> dict[str, WorkerGroup]:
        """By role, and as `rollout` a sampler that lives in the actor's processes."""
        plan, placement, neighbours = self.plan, self.plan.placement, self.neighbours
        together = by_process([model for model, _ in plan.engines])
        workers = {
            model.role: ClassWithInitArgs(EngineWorker, plan.engine_plan(model), neighbours)
            for model, _ in plan.engines
        }
        if placement.sampler and placement.fused:
            together[0].append("rollout")
            workers["rollout"] = replica_worker(plan, placement.sampler, placement.fused, neighbours)
        fused = [create_colocated_worker_cls({role: workers[role] for role in roles}) for roles in together]
        groups = self._at_once([partial(self._group, placement.actor, worker) for worker in fused])
        for group in groups[1:]:
            groups[0].link(group)
        return {
            role: view
            for group, roles in zip(groups, together, strict=True)
            for role, view in group.spawn(roles).items()
        }

    def serve(self, serving: Serving, fused: WorkerGroup | None = None) -> Served:
        config, placement = self.plan.config, self.plan.placement
        devices = placement.replicas[serving.name]
        # In the driver's process, a reward model isn't timed: on a CPU, one of its passes may take very long.
        timeout = config.rollout.timeout_seconds if self.pool_of or serving.name == "rollout" else None

        def start(index: int) -> WorkerGroup:
            return self._group(devices[index], replica_worker(self.plan, serving, devices[index], self.neighbours))

        def restart(index: int) -> ServedReplica:
            try:
                return ServedReplica(self.stack.enter_context(start(index)), timeout)
            except WorkerError as error:
                raise ReplicaDown(str(error)) from error

        guests = [fused.subgroup([rank]) for rank in placement.fused] if fused else []
        replicas = [ServedReplica(guest, timeout, guest=True) for guest in guests]
        groups = self._at_once([partial(start, index) for index in range(len(replicas), len(devices))])
        replicas += [ServedReplica(group, timeout, guest=not self.pool_of) for group in groups]
        shared = [index for index, replica in enumerate(devices) if placement.takes_turns(replica)]
        return Served(ReplicaSet(serving.name, replicas, restart, config.rollout.max_restarts), shared)

    def _group(self, devices: range, worker: ClassWithInitArgs) -> WorkerGroup:
        if not self.pool_of:
            return WorkerGroup(cls_with_init=worker)
        from rl_controller.ray import RayWorkerGroup

        return RayWorkerGroup(self.pool_of(devices), worker)

    def _at_once(self, starts: list[Callable[[], WorkerGroup]]) -> list[WorkerGroup]:
        """The first failure is raised without waiting for the others, which end when their devices are released."""
        if len(starts) < 2 or not self.pool_of:
            return [self.stack.enter_context(start()) for start in starts]
        threads = ThreadPoolExecutor(len(starts))
        futures = [threads.submit(start) for start in starts]
        threads.shutdown(wait=False)
        for future in as_completed(futures):
            self.stack.enter_context(future.result())
        return [future.result() for future in futures]


@contextlib.contextmanager
def _sound_devices(plan: Plan, after_loss: bool) -> Iterator[tuple[Callable[[range], RayResourcePool], Neighbours]]:
    """As `reserve`, on hosts that have been checked and are watched."""
    from rl_controller.ray import HostWatch, start_ray

    cluster, every_device = plan.config.cluster, range(plan.placement.total_devices)
    deadline, last_reason = time.monotonic() + cluster.wait_seconds, None
    with _blaming(f"cluster.address={cluster.address}"):
        session = start_ray(cluster.address)
    with session, contextlib.ExitStack() as stack:
        while True:
            try:
                pool_of, neighbours = stack.enter_context(reserve(plan.config, plan.placement))
                hosts = stack.enter_context(HostWatch(pool_of(every_device), cluster.timeout_seconds))
                check_hosts(plan, hosts)
                break
            except ConfigError as error:
                if not after_loss:
                    raise
                stack.close()
                if time.monotonic() > deadline:
                    raise TrainingError(
                        f"The cluster wasn't whole again within {cluster.wait_seconds:g} s (cluster.wait_seconds). "
                        f"Once it is, the same command resumes from the last checkpoint. {error}"
                    ) from error
                if str(error) != last_reason:
                    log.warning("Waiting for the cluster (cluster.wait_seconds=%g). %s", cluster.wait_seconds, error)
                last_reason = str(error)
                time.sleep(_RETRY_SECONDS)
        with _naming_loss(hosts):
            yield pool_of, neighbours


@contextlib.contextmanager
def _naming_loss(hosts: HostWatch) -> Iterator[None]:
    """A lost host or link is the cause of whatever the workers fail with, be it a collective's error."""
    from ray.exceptions import RayError

    try:
        yield
    except (WorkerError, ReplicaDown, RayError) as error:
        if isinstance(error.__cause__, ConfigError) or not (loss := hosts.loss()):
            raise
        raise WorkerLost(loss if loss in str(error) else f"{loss}\n{error}") from error


@contextlib.contextmanager
def reserve(config: Config, placement: Placement) -> Iterator[tuple[Callable[[range], RayResourcePool], Neighbours]]:
    """Reserves the placement's devices, and gives a function from some of them to their pool."""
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
        neighbours = Neighbours(cluster, processes, busy, on_gpus=bool(gpus) or cluster.device == "cuda")
        with RayResourcePool(nodes, use_gpu=neighbours.on_gpus) as pool:
            with _blaming(device_settings(config)):
                pool.get_placement_groups()

            def pool_of(devices: range) -> RayResourcePool:
                sizes = [size for size in (devices.start, len(devices), total - devices.stop) if size]
                return split_resource_pool(pool, sizes)[bool(devices.start)]

            yield pool_of, neighbours


@contextlib.contextmanager
def _blaming(settings: str) -> Iterator[None]:
    """The controller knows its own arguments, but not the settings that they came from."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"With {settings}: {error}") from error
