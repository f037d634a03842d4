"""vLLM's processes on the nodes of a replica other than its first, as `vllm serve --headless` starts them."""

import os
import sys
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.utils import CoreEngineProcManager

from rl_config import Serving
from rl_rollout.vllm.engine import refusing
from rl_rollout.vllm.extension import Executor
from rl_rollout.vllm.processes import Node

_STARTED = "started"


def report_start(node: Node) -> None:
    """The first node tells the others that the whole replica is up."""
    node.store.set(_STARTED, "")


def follow(serving: Serving, node: Node, config: Any) -> object:
    """Starts this node's processes, and waits until the replica is up. They run for as long as the result is kept."""
    with refusing(serving):
        owner, processes = (_start_workers if config.parallel_config.node_rank_within_dp else _start_engines)(config)
        sentinels = [process.sentinel for process in processes]
        while not node.store.check([_STARTED]):
            if wait(sentinels, timeout=0.1):
                raise RuntimeError(f"A process on the replica's node {node.rank} ended. The cause is in the output.")
    threading.Thread(target=_end_with_any, args=(sentinels,), name="rl-vllm-watch", daemon=True).start()
    return owner


def _start_workers(config: Any) -> tuple[object, list[Any]]:
    """Further devices of an engine that runs on an earlier node."""
    if not config.model_config.is_moe:
        # As that engine does with its own config.
        config.parallel_config.reconfigure_for_independent_dp_rank()
    executor = Executor(config, monitor_workers=False)
    return executor, [worker.proc for worker in executor.workers]


def _start_engines(config: Any) -> tuple[object, list[Any]]:
    """Data-parallel engines, which take their requests from the first node."""
    layout = config.parallel_config
    manager = CoreEngineProcManager(
        local_engine_count=layout.data_parallel_size_local,
        start_index=layout.data_parallel_rank,
        local_start_index=0,
        vllm_config=config,
        local_client=False,
        handshake_address=get_tcp_uri(layout.data_parallel_master_ip, layout.data_parallel_rpc_port),
        executor_class=Executor,
        collect_stats=False,
    )
    return manager, manager.processes


def _end_with_any(sentinels: list[int]) -> None:
    """The first node would go on waiting for a dead process on another. The driver notices a dead rank at once."""
    wait(sentinels)
    # They also end when the replica is shut down, and then this process is killed meanwhile.
    time.sleep(1)
    print("One of vLLM's processes on this node has died.", file=sys.stderr, flush=True)
    os._exit(1)
