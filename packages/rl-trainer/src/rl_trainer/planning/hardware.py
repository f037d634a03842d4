"""The devices that a plan is made for: those that the settings describe, or this machine's."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from rl_config import ClusterConfig, Config, has_sampler, sampler_on, with_sampler
from rl_controller.models import Device
from rl_trainer.planning.placement import place


@dataclass(frozen=True)
class Hardware:
    device: Device
    devices_per_node: int
    assumed: tuple[str, ...] = ()
    """The settings for which a common value stands in, since this machine can't tell."""
    elsewhere: bool = False
    """Whether this machine lacks that kind of device."""

    @classmethod
    def described(cls, config: Config) -> Self:
        """What `cluster` says, and for the rest this machine. No cluster is asked."""
        cluster = config.cluster
        if cluster.device == "cuda" and not torch.cuda.is_available():
            device = Device(torch.device("cuda"), int((cluster.device_memory_gib or 80) * 2**30), native_bfloat16=True)
            unset = [name for name in ("device_memory_gib", "devices_per_node") if getattr(cluster, name) is None]
            return cls(
                device, cluster.devices_per_node or 8, tuple(f"cluster.{name}" for name in unset), elsewhere=True
            )
        device, total = Device.select(cluster), place(config).total_devices
        per_node = cluster.devices_per_node or (total if device.kind == "cpu" else torch.cuda.device_count())
        return cls(share_of_host(device, cluster, min(per_node, total) if cluster.address else total), per_node)


def share_of_host(device: Device, cluster: ClusterConfig, processes: int) -> Device:
    """CPU devices on one machine share its memory."""
    if device.kind != "cpu" or cluster.device_memory_gib:
        return device
    return dataclasses.replace(device, memory_bytes=device.memory_bytes // processes)


def with_sampler_there(config: Config, hardware: Hardware) -> Config:
    """Settles `rollout.backend=auto` for GPUs that are elsewhere, of whose libraries this machine says nothing."""
    if not (hardware.elsewhere and config.rollout.backend == "auto" and has_sampler(config)):
        return config
    return with_sampler(config, sampler_on(config, cuda=True, installed=True))
