"""Starts a sampler's replicas for a caller that holds the weights itself, and gets those weights to them."""

import asyncio
import contextlib
import shutil
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rl_config import ClusterConfig, ConfigError, RolloutConfig, Serving
from rl_controller import ClassWithInitArgs, WorkerError, WorkerGroup
from rl_controller.models import Device, StoredForm, load_info, load_tokenizer, read_weights
from rl_controller.replicas import ReplicaSet, ServedReplica
from rl_controller.transport import Sender
from rl_rollout.contract import ReplicaPlan, SamplerServer, SamplerWorker
from rl_rollout.managed import ManagedSampler, NamedWeights
from rl_rollout.weights import write_weights


def start_workers(
    backend: type[SamplerWorker],
    serving: Serving,
    config: RolloutConfig,
    cluster: ClusterConfig,
    stack: contextlib.ExitStack,
) -> ManagedSampler:
    """In this process if the backend and the settings allow it, and otherwise on Ray."""
    count = (serving.devices or serving.replica_size) // serving.replica_size
    parameters = load_info(serving.model).parameters
    plan = ReplicaPlan(
        serving=serving,
        ranks=serving.replica_size,
        sleeps=backend.capabilities.sleeps,
        select_device=partial(Device.select, cluster),
        cache_bytes=partial(_cache_bytes, serving, parameters, config.memory_fraction),
    )
    needs_ray = count * plan.ranks > 1 or not backend.capabilities.in_process
    if not (needs_ray or cluster.address or cluster.executor == "ray"):
        replica = ServedReplica(stack.enter_context(WorkerGroup(cls_with_init=ClassWithInitArgs(backend, plan))))
        return ManagedSampler(serving, ReplicaSet(serving.name, [replica]), _Inline(replica))
    settings = f"rollout.backend={serving.backend} on {count * plan.ranks} device(s)"
    if cluster.executor == "inline":
        raise ConfigError(f"cluster.executor=inline runs in this process, and {settings} needs Ray.")
    if not find_spec("ray"):
        raise ConfigError(f"{settings} needs Ray, which is not installed. Install rl-controller[ray].")
    try:
        groups = _start_on_ray(backend, plan, count, cluster, stack)
    except WorkerError as error:
        if isinstance(error.__cause__, ConfigError):
            raise ConfigError(str(error.__cause__)) from error
        raise
    replicas = [ServedReplica(group, config.timeout_seconds) for group in groups]
    return ManagedSampler(serving, ReplicaSet(serving.name, replicas), _Broadcast(replicas, plan.ranks))


async def join_servers(
    backend: type[SamplerServer],
    serving: Serving,
    config: RolloutConfig,
    folder: Path | None,
    stack: contextlib.ExitStack,
) -> ManagedSampler:
    if not config.urls:
        raise ConfigError(f"rollout.urls is required for rollout.backend={serving.backend}.")
    tokenizer = load_tokenizer(serving.model)
    servers = []
    for url in config.urls:
        servers.append(backend(url, config, serving.model, tokenizer, updates=folder is not None))
        stack.callback(servers[-1].close)
    if folder is None:
        return ManagedSampler(serving, ReplicaSet(serving.name, servers), None)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weights-", dir=folder)))
    scratch.chmod(folder.stat().st_mode)  # The servers may be another user's.
    files = _Files(servers, StoredForm(serving.model), scratch)
    # The servers may hold the weights of an earlier run.
    await files.send(list(read_weights(serving.model)), 0)
    return ManagedSampler(serving, ReplicaSet(serving.name, servers), files)


def _start_on_ray(
    backend: type[SamplerWorker], plan: ReplicaPlan, count: int, cluster: ClusterConfig, stack: contextlib.ExitStack
) -> list[WorkerGroup]:
    from rl_controller.ray import RayResourcePool, RayWorkerGroup, start_ray

    ray = stack.enter_context(start_ray(cluster.address))
    on_gpus = cluster.device == "cuda" or (cluster.device == "auto" and any(node.gpus for node in ray.nodes))
    if not on_gpus:
        plan = replace(plan, select_device=partial(_share_of_host, cluster, count * plan.ranks))
    most = cluster.devices_per_node or max(node.gpus if on_gpus else node.cpus for node in ray.nodes) or plan.ranks
    per_node = max(size for size in range(1, most + 1) if plan.ranks % size == 0)
    nodes = [per_node] * (plan.ranks // per_node)
    pools = [stack.enter_context(RayResourcePool(nodes, use_gpu=on_gpus)) for _ in range(count)]
    for pool in pools:
        pool.get_placement_groups()
    with ThreadPoolExecutor(count) as threads:
        starts = [threads.submit(RayWorkerGroup, pool, ClassWithInitArgs(backend, plan)) for pool in pools]
    return [stack.enter_context(start.result()) for start in starts]


def _share_of_host(cluster: ClusterConfig, processes: int) -> Device:
    device = Device.select(cluster)
    if cluster.device_memory_gib:
        return device
    return replace(device, memory_bytes=device.memory_bytes // processes)


def _cache_bytes(serving: Serving, parameters: int, fraction: float | None, device: Device) -> int:
    """`rollout.memory_fraction` of the device, or else half of what the weights leave."""
    if fraction:
        return int(device.memory_bytes * fraction)
    parts = serving.parallel.tensor * serving.parallel.pipeline
    return device.working_bytes(parameters * device.compute_dtype(serving.model.dtype).itemsize // parts)


@dataclass
class _Inline:
    replica: ServedReplica
    through_host = False

    async def send(self, weights: NamedWeights, version: int) -> None:
        await self.replica.call("receive_inline", weights, version)


@dataclass
class _Broadcast:
    """From host memory, since the caller may share a GPU with a replica, which NCCL doesn't allow."""

    replicas: list[ServedReplica]
    ranks: int
    sender: Sender | None = None
    through_host = True

    async def send(self, weights: NamedWeights, version: int) -> None:
        self.sender = self.sender or await self._connect()
        sending = asyncio.to_thread(deque, self.sender.passing(weights), 0)
        await asyncio.gather(sending, *(replica.receive(version) for replica in self.replicas))

    async def _connect(self) -> Sender:
        from rl_controller.ray import DriverSender

        sender = DriverSender(len(self.replicas) * self.ranks)
        calls = [asyncio.to_thread(sender.connect)]
        for index, replica in enumerate(self.replicas):
            calls.append(replica.connect(sender.sources[index * self.ranks : (index + 1) * self.ranks]))
        await asyncio.gather(*calls)
        return sender


@dataclass
class _Files:
    servers: list[SamplerServer]
    form: StoredForm
    folder: Path
    loads: int = 0
    through_host = True

    async def send(self, weights: NamedWeights, version: int) -> None:
        # A new name each time, since a server may still have the earlier files mapped or cached.
        self.loads += 1
        newest = self.folder / f"load-{self.loads}"
        write_weights(self.form, weights, newest)
        await asyncio.gather(*(server.load(newest, version) for server in self.servers))
        for earlier in set(self.folder.iterdir()) - {newest}:
            shutil.rmtree(earlier, ignore_errors=True)
