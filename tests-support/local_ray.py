"""Ray clusters of several nodes on this machine, for tests. Resources are only numbers, so the GPUs are pretend."""

import contextlib
import os
import shutil

from ray.cluster_utils import Cluster

from rl_controller.ray import start_ray
from rl_controller.ray.head import environment, isolated, private_folder


@contextlib.contextmanager
def cluster(nodes):
    """A running cluster that this process has joined, and that others can join at `.address`.

    `nodes` has the arguments of each node, such as `{"num_cpus": 4, "num_gpus": 4}`. Call it on the main thread: Ray's
    processes die with the thread that starts them.
    """
    folder = private_folder()
    defaults = {"include_dashboard": False, "no_monitor": True, "object_store_memory": 512 * 2**20}
    # Ray refuses a node with more GPUs than this variable lists.
    gpus = ",".join(map(str, range(max(node.get("num_gpus", 0) for node in nodes))))
    running = Cluster()
    try:
        with (
            isolated(folder),
            environment({"CUDA_VISIBLE_DEVICES": gpus} if "CUDA_VISIBLE_DEVICES" in os.environ else {}),
        ):
            for node in nodes:
                running.add_node(**defaults | node)
        with start_ray(running.address):
            running.connected = True
            yield running
    finally:
        # Inside the block, so that the address file that this deletes is its own and not the machine's.
        with isolated(folder):
            running.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
