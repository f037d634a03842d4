"""Weights from a driver that holds them itself."""

import os

import ray
import torch

from rl_controller.ray.head import environment
from rl_controller.ray.host import interface_of
from rl_controller.transport import BroadcastSender


class DriverSender(BroadcastSender):
    """A broadcast from the driver's host memory to workers on any devices. Ray must be running."""

    def __init__(self, receivers: int) -> None:
        if not ray.is_initialized():
            raise RuntimeError("a DriverSender needs a running Ray, whose address for this machine it uses")
        self._address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        super().__init__(self._address, receivers, torch.device("cpu"))
        self.sources = [source | {"device": "cpu"} for source in self.sources]

    def connect(self) -> None:
        # Left to itself, gloo looks up the host's name, and listens there.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(self._address)
        with environment({"GLOO_SOCKET_IFNAME": interface} if interface else {}):
            super().connect()
