"""Worker groups whose ranks are processes on a Ray cluster."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError("rl_controller.ray needs Ray: install rl-controller[ray]", name="ray")

from rl_controller.fused import FusedWorker, create_colocated_worker_cls
from rl_controller.ray.group import RayClassWithInitArgs, RayWorkerGroup
from rl_controller.ray.pool import RayResourcePool, merge_resource_pool, split_resource_pool
from rl_controller.ray.sender import DriverSender
from rl_controller.ray.session import start_ray
from rl_controller.ray.watch import HostWatch

__all__ = [
    "DriverSender",
    "FusedWorker",
    "HostWatch",
    "RayClassWithInitArgs",
    "RayResourcePool",
    "RayWorkerGroup",
    "create_colocated_worker_cls",
    "merge_resource_pool",
    "split_resource_pool",
    "start_ray",
]
