"""How vLLM's processes reach each other: in the replica's one store, and only with the run's token."""

import functools
import importlib
import json
import os
from collections.abc import Callable
from typing import Any

import zmq
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from vllm.v1.engine.coordinator import DPCoordinatorProc
from zmq.utils import z85

from rl_controller import signing
from rl_controller.meeting import join_meeting
from rl_rollout.vllm.processes import MEETING, MEETING_TIMEOUT, NODES

_RUN_COORDINATOR = DPCoordinatorProc.run_coordinator


@functools.cache
def secure() -> None:
    """Each of vLLM's processes calls this before it meets another."""
    for module in ("vllm.distributed.utils", "torch.distributed.rendezvous"):
        vars(importlib.import_module(module))["TCPStore"] = _Store
    signing.sign_object_collectives()
    # These send pickles of their own, through a store and through gloo.
    for module in ("vllm.distributed.utils", "vllm.distributed.parallel_state"):
        vars(importlib.import_module(module))["pickle"] = signing
    # On one node, all ZMQ sockets are files in the replica's private folder.
    if int(os.environ[NODES]) > 1:
        for name in ("bind", "connect"):
            setattr(zmq.Socket, name, _with_curve(getattr(zmq.Socket, name), is_server=name == "bind"))
        DPCoordinatorProc.run_coordinator = staticmethod(_run_coordinator)


class _Store(PrefixStore):
    """In the place of a TCPStore, which would listen on every interface. Its port only names a part of our store."""

    def __init__(self, host_name: str, port: int, *_: Any, master_listen_fd: int | None = None, **__: Any) -> None:
        if master_listen_fd is not None:
            os.close(master_listen_fd)
        self.port = port or os.getpid()
        super().__init__(str(self.port), join_meeting(json.loads(os.environ[MEETING]), MEETING_TIMEOUT))


def _with_curve(method: Callable[..., Any], is_server: bool) -> Callable[..., Any]:
    """A CURVE server answers only a client that knows its public key, and that key follows from the token."""
    secret = z85.encode(signing.key_for("zmq"))
    public = zmq.curve_public(secret)

    def guarded(socket: Any, addr: str) -> Any:
        if addr.startswith("tcp://"):
            if is_server:
                socket.curve_secretkey, socket.curve_server = secret, True
            else:
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.curve_serverkey = public
        return method(socket, addr)

    return guarded


def _run_coordinator(**arguments: Any) -> None:
    """The process that balances data-parallel engines would import nothing of ours."""
    secure()
    _RUN_COORDINATOR(**arguments)
