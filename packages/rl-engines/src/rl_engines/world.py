"""The processes that run one model together."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rl_config import ConfigError
from rl_controller.models import Device

_ENVIRONMENT = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class World:
    """`World()` is a process on its own, which needs no process group."""

    rank: int = 0
    size: int = 1
    host_group: dist.ProcessGroup | None = None
    """All ranks over gloo, so that agreeing on a number doesn't wait for a device."""

    @classmethod
    def join(cls, devices: int, device: Device, key: str = "actor") -> "World":
        """Uses the default process group, and starts it from the launcher's environment if nobody has."""
        if devices == 1:
            return cls()
        started = dist.is_initialized()
        if not started and (missing := [name for name in _ENVIRONMENT if name not in os.environ]):
            raise ConfigError(
                f"{key}.devices={devices} needs a process for each device, but this one has no {', '.join(missing)} "
                f"in its environment. Start it with a launcher, such as `torchrun --nproc-per-node {devices}`."
            )
        size = dist.get_world_size() if started else int(os.environ["WORLD_SIZE"])
        if size != devices:
            raise ConfigError(f"{key}.devices={devices}, but the launcher started WORLD_SIZE={size} processes.")
        if not started:
            backend = dist.get_default_backend_for_device(device.kind)
            dist.init_process_group("gloo" if device.kind == "cpu" else f"cpu:gloo,{device.kind}:{backend}")
        return cls(dist.get_rank(), size, _host_group(dist.group.WORLD))

    def gather[T](self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks. Bad input or a bad file on one raises on all, which leaves none in a collective."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.gather(error)
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure

    @functools.cache  # noqa: B019
    def mesh(self, kind: str, inner: int) -> DeviceMesh:
        """Groups of `inner` neighbouring ranks. Engines share them, because each NCCL group takes device memory."""
        return init_device_mesh(kind, (self.size // inner, inner), mesh_dim_names=("outer", "inner"))


@functools.cache
def _host_group(default: Any) -> Any:
    return default if "gloo" in dist.get_backend_config(default) else dist.new_group(backend="gloo")
