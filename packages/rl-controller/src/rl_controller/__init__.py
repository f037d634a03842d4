"""Batches, trajectories and worker groups that one driver calls as a single object.

Users may rely on the names that the README and the manual show. The others are for the rl-stack packages,
as are `columns`, `media`, `replicas` and `transport`.
"""

from rl_controller.arrays import PerToken, Routes, array_of
from rl_controller.batch import Batch, DataProto, pad_dataproto_to_divisor, unpad_dataproto
from rl_controller.dispatch import Dispatch, Execute, make_nd_compute_dataproto_dispatch_fn, register_dispatch_mode
from rl_controller.failure import WorkerError
from rl_controller.fused import FusedWorker, create_colocated_worker_cls
from rl_controller.future import Future
from rl_controller.group import WorkerGroup
from rl_controller.trajectory import ROUTES, Trajectory
from rl_controller.worker import ClassWithInitArgs, ResourcePool, Worker, register

__all__ = [
    "ROUTES",
    "Batch",
    "ClassWithInitArgs",
    "DataProto",
    "Dispatch",
    "Execute",
    "FusedWorker",
    "Future",
    "PerToken",
    "ResourcePool",
    "Routes",
    "Trajectory",
    "Worker",
    "WorkerError",
    "WorkerGroup",
    "array_of",
    "create_colocated_worker_cls",
    "make_nd_compute_dataproto_dispatch_fn",
    "pad_dataproto_to_divisor",
    "register",
    "register_dispatch_mode",
    "unpad_dataproto",
]
