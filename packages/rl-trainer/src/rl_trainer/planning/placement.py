"""Which devices each role gets. Devices are numbered in node order, and the actor's come first."""

from dataclasses import dataclass

from rl_config import Config, ConfigError


@dataclass(frozen=True)
class Placement:
    total_devices: int
    rollout_offset: int
    actor: range
    """The devices that train. There are none in a run that only samples."""
    rollout: range
    """The devices that sample, a replica on each. There are none in a run that only trains, or has external servers."""
    inline: bool

    @property
    def colocated(self) -> range:
        """The devices on which sampling and training take turns."""
        return range(self.rollout.start, min(self.rollout.stop, self.actor.stop))

    @property
    def separate(self) -> range:
        """The devices that only sample."""
        return self.rollout[len(self.colocated) :]

    def nodes(self, devices_per_node: int) -> list[range]:
        """The devices on each node. Only the last may be part full."""
        devices = range(self.total_devices)
        return [devices[start : start + devices_per_node] for start in devices[::devices_per_node]]


def place(config: Config) -> Placement:
    mode, cluster, training = config.trainer.mode, config.cluster, config.actor.devices
    actor = range(0 if mode == "rollout_only" else training)
    if mode == "train_only":
        total, offset, sampling = training, 0, 0
    elif config.rollout.backend == "external":
        total, offset, sampling = training, len(actor), 0
    else:
        offset, sampling = 0 if cluster.colocate else len(actor), config.rollout.devices or training
        total = max(len(actor), offset + sampling)

    if cluster.executor == "inline" and cluster.address:
        raise ConfigError(
            f"cluster.executor=inline runs in this process, so it can't use cluster.address={cluster.address}."
        )
    if cluster.executor == "inline" and total > 1:
        raise ConfigError(
            f"cluster.executor=inline has one device, but {device_settings(config)} need {total}. "
            "Use cluster.executor=auto."
        )
    inline = cluster.executor != "ray" and total == 1 and not cluster.address
    return Placement(total, offset, actor, range(offset, offset + sampling), inline)


def device_settings(config: Config) -> str:
    """The settings that decide how many devices a run takes, for a message."""
    return (
        f"actor.devices={config.actor.devices}, rollout.devices={config.rollout.devices or 'null'} "
        f"and cluster.colocate={str(config.cluster.colocate).lower()}"
    )
