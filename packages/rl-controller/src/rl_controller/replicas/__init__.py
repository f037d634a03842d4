"""Replicas of a served model behind a router, which sends a lost request again."""

from rl_controller.replicas.replica_set import Replica, ReplicaDown, ReplicaSet
from rl_controller.replicas.served import ReplicaWorker, ServedReplica

__all__ = ["Replica", "ReplicaDown", "ReplicaSet", "ReplicaWorker", "ServedReplica"]
