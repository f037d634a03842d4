"""Prepares one Ray actor on each of a replica's nodes to be the parent of vLLM's processes there."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from rl_config import ConfigError, Serving
from rl_controller.meeting import join_meeting, open_meeting, reserve_port

FOLDER = "VLLM_RPC_BASE_PATH"
"""The variable that names a private folder for the sockets and files of the replica's processes on a node."""
MEETING = "RL_VLLM_MEETING"
"""The variable that holds the place of the replica's store, as JSON."""
NODES = "RL_VLLM_NODES"
"""The variable that holds the number of the replica's nodes."""
MEETING_TIMEOUT = timedelta(minutes=30)

# In the background, because Ray kills an exiting actor's children.
_REAPER = 'exec 3<&0; (read _ <&3; kill -KILL "-$1" 2>/dev/null; rm -rf $(cat "$0/shared" 2>/dev/null) "$0") &'


@dataclass(frozen=True)
class Node:
    """This node's part in a replica. Requests arrive on the one of rank 0."""

    rank: int
    count: int
    first_address: str
    handshake_port: int
    """Where data-parallel engines on other nodes report to the first."""
    store: Store
    reserved: socket.socket | None
    """On the first node, what keeps `handshake_port` free."""


def take_node(serving: Serving, rank: int) -> Node | None:
    """All of a replica's ranks call this together. The first on each node gets that node, with its devices."""
    import ray

    if not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        raise ConfigError(f"{serving.key}.backend=vllm needs processes of its own. Use cluster.executor=ray.")
    with _gathering(serving.replica_size) as gather:
        counts = [len(list(ranks)) for _, ranks in itertools.groupby(gather(ray.get_runtime_context().get_node_id()))]
        check_spread(serving, counts)
        gpus = gather(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        node_rank, local_rank = divmod(rank, counts[0])
        address = ray.util.get_node_ip_address() if len(counts) > 1 else "127.0.0.1"  # type: ignore[no-untyped-call]
        if local_rank == 0:
            _confine(",".join(filter(None, gpus[rank : rank + counts[0]])), address)
        store = reserved = first = None
        if rank == 0:
            store, place = open_meeting(address, -1, MEETING_TIMEOUT, os.environ[FOLDER])
            reserved = reserve_port(address)
            first = place, address, reserved.getsockname()[1]
        place, first_address, port = gather(first)[0]
    if local_rank:
        return None
    os.environ.update({MEETING: json.dumps(place), NODES: str(len(counts))})
    return Node(node_rank, len(counts), first_address, port, store or join_meeting(place, MEETING_TIMEOUT), reserved)


def check_spread(serving: Serving, counts: list[int]) -> None:
    """Refuses a replica that vLLM can't lay out with so many of its devices on each node."""
    key, engine = serving.key, serving.parallel.tensor * serving.parallel.pipeline
    if len(set(counts)) > 1 or (counts[0] % engine and engine % counts[0]):
        raise ConfigError(
            f"{key}.parallel: a replica has {' + '.join(map(str, counts))} devices on its nodes. vLLM needs equally "
            f"many on each, and that number must divide tensor x pipeline = {engine} or be a multiple of it. "
            "Devices fill nodes in order, so change cluster.devices_per_node or the devices of the roles before it."
        )


@contextlib.contextmanager
def _gathering(size: int) -> Iterator[Callable[[Any], list[Any]]]:
    """A function that gives every rank's value. The group ends with the block, since vLLM makes its own."""

    def gather(value: Any) -> list[Any]:
        values = [value] * size
        if size > 1:
            dist.all_gather_object(values, value)
        return values

    if size > 1:
        dist.init_process_group("gloo")
    yield gather
    if size > 1:
        dist.destroy_process_group()


def _confine(gpus: str, address: str) -> None:
    """What is started from now on sees `gpus`, listens at `address`, and ends with this process, however that ends."""
    # The path of a socket may have only 107 characters.
    folder = tempfile.mkdtemp(prefix="rl-vllm-", dir="/tmp")
    os.environ.update({FOLDER: folder}, CUDA_VISIBLE_DEVICES=gpus, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP=address)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    reader, writer = os.pipe()
    subprocess.run(["sh", "-c", _REAPER, folder, str(os.getpid())], stdin=reader, start_new_session=True, check=True)
    os.close(reader)
    lifeline = os.fdopen(writer, "w")
    os.register_at_fork(after_in_child=lifeline.close)


def note_shared_memory() -> None:
    """Lists the engine's message queues for removal, since its processes are killed rather than asked to end."""
    import psutil

    files: set[str] = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            files.update(re.findall(r"/dev/shm/psm_\w+", Path(f"/proc/{child.pid}/maps").read_text()))
    Path(os.environ[FOLDER], "shared").write_text("\n".join(files))
