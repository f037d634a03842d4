"""Batches, trajectories and worker groups that one driver calls as a single object."""

from rl_controller.batch import Batch, DataProto
from rl_controller.dispatch import Dispatch, Execute
from rl_controller.group import Future, WorkerGroup
from rl_controller.trajectory import Trajectory
from rl_controller.worker import ClassWithInitArgs, ResourcePool, Worker, register

__all__ = [
    "Batch",
    "ClassWithInitArgs",
    "DataProto",
    "Dispatch",
    "Execute",
    "Future",
    "ResourcePool",
    "Trajectory",
    "Worker",
    "WorkerGroup",
    "register",
]
