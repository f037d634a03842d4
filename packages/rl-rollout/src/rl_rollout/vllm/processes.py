"""Prepares a Ray actor to be the parent of vLLM's processes."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch.distributed as dist

from rl_config import ConfigError

FOLDER = "VLLM_RPC_BASE_PATH"
"""The variable that names a private folder for the replica's sockets and stores."""

# In the background, because Ray kills an exiting actor's children.
_REAPER = 'exec 3<&0; (read _ <&3; kill -KILL "-$1" 2>/dev/null; rm -rf $(cat "$0/shared" 2>/dev/null) "$0") &'


def gather_gpus(key: str, world_size: int) -> str:
    """The GPUs of all ranks, in their order, as `CUDA_VISIBLE_DEVICES` lists them."""
    import ray

    if not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        raise ConfigError(f"{key}.backend=vllm needs processes of its own. Use cluster.executor=ray.")
    places = [(ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", ""))] * world_size
    if world_size > 1:
        dist.init_process_group("gloo")
        dist.all_gather_object(places, places[0])
        dist.destroy_process_group()
    if (nodes := len({node for node, _ in places})) > 1:
        raise ConfigError(
            f"{key}.parallel: a replica's {world_size} devices lie on {nodes} nodes, and must lie on one. "
            "Choose a size that divides a node's devices, or for a larger model use rollout.backend=external."
        )
    return ",".join(gpu for _, gpu in places if gpu)


def confine(gpus: str) -> None:
    """What is started from now on sees `gpus`, stays on this machine, and ends with this process, however that ends."""
    # The path of a socket may have only 107 characters.
    folder = tempfile.mkdtemp(prefix="rl-vllm-", dir="/tmp")
    os.environ.update({FOLDER: folder}, CUDA_VISIBLE_DEVICES=gpus, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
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
