"""Which devices each role gets. Devices are numbered in node order, and the actor's come first."""

from dataclasses import dataclass

from rl_config import Config, ConfigError, Serving, servings
from rl_trainer.planning.wanted import Wanted


@dataclass(frozen=True)
class Placement:
    total_devices: int
    rollout_offset: int
    actor: range
    """The devices that train. There are none in a run that only samples."""
    servings: list[Serving]
    """The sampler, unless its servers are external, and then the reward models. None in a run that only trains."""
    served: dict[str, range]
    """The devices of each of those, by name."""
    inline: bool
    external: Serving | None
    """The sampler, if its replicas are the user's servers."""

    @property
    def sampler(self) -> Serving | None:
        """The sampler, if it runs on the run's own devices."""
        return self.servings[0] if self.rollout else None

    @property
    def rollout(self) -> range:
        return self.served.get("rollout", range(0))

    @property
    def replicas(self) -> dict[str, list[range]]:
        return {serving.name: _cut(self.served[serving.name], serving.replica_size) for serving in self.servings}

    @property
    def colocated(self) -> range:
        """The devices on which sampling and training take turns."""
        return range(self.rollout.start, min(self.rollout.stop, self.actor.stop))

    @property
    def fused(self) -> range:
        """Those of them on which the sampler lives in the actor's process."""
        if self.sampler and self.colocated and self.sampler.capabilities.in_process:
            return self.colocated
        return range(0)

    @property
    def has_guests(self) -> bool:
        """Whether a served model has a process of its own on one of the actor's devices."""
        return sum(devices.start < self.actor.stop for devices in self.served.values()) > bool(self.fused)

    def takes_turns(self, replica: range) -> bool:
        users = [self.actor, *self.served.values()]
        return sum(replica.start < used.stop and used.start < replica.stop for used in users) > 1

    def nodes(self, devices_per_node: int) -> list[range]:
        """The devices on each node. Only the last may be part full."""
        return _cut(range(self.total_devices), devices_per_node)


def place(config: Config, wanted: Wanted | None = None) -> Placement:
    wanted = wanted or Wanted.of(config)
    cluster, training = config.cluster, config.actor.devices
    actor = range(training if wanted.engines else 0)
    sampler, *rewards = servings(config)
    served: dict[str, range] = {}
    external = None
    if not wanted.reward_models:
        rewards = []
    if not wanted.sampler:
        total, offset = training, 0
    elif sampler.capabilities.external:
        total, offset, external = training, len(actor), sampler
    else:
        offset = 0 if cluster.colocate else len(actor)
        served["rollout"] = range(offset, offset + (sampler.devices or training))
        total = max(len(actor), served["rollout"].stop)
    if any(reward.devices is None for reward in rewards):
        total = max(total, training)
    for reward in rewards:
        served[reward.name] = range(total, total + reward.devices) if reward.devices else range(training)
        total += reward.devices or 0
    used = [serving for serving in (sampler, *rewards) if serving.name in served]

    needs_ray = next((serving for serving in used if not serving.capabilities.in_process), None)
    if cluster.executor == "inline" and (cluster.address or needs_ray):
        other = f"{needs_ray.key}.backend={needs_ray.backend}" if needs_ray else f"cluster.address={cluster.address}"
        raise ConfigError(f"cluster.executor=inline runs in this process, so it can't use {other}.")
    if cluster.executor == "inline" and total > 1:
        raise ConfigError(
            f"cluster.executor=inline has one device, but {device_settings(config)} need {total}. "
            "Use cluster.executor=auto."
        )
    inline = cluster.executor != "ray" and total == 1 and not cluster.address and not needs_ray
    placement = Placement(total, offset, actor, used, served, inline, external)
    for serving in used:
        if not serving.capabilities.sleeps and placement.takes_turns(served[serving.name]):
            raise ConfigError(
                f"{serving.key}.backend={serving.backend} can't sleep, so it can't take turns on a device. "
                "Set cluster.colocate=false, and give each reward model devices of its own."
            )
    return placement


def _cut(devices: range, size: int) -> list[range]:
    return [devices[start : start + size] for start in range(0, len(devices), size)]


def device_settings(config: Config) -> str:
    """The settings that decide how many devices a run takes, for a message."""
    rewards = [
        f"reward.models.{at}.devices={own.devices}, " for at, own in enumerate(config.reward.models) if own.devices
    ]
    return (
        f"{''.join(rewards)}actor.devices={config.actor.devices}, rollout.devices={config.rollout.devices or 'null'} "
        f"and cluster.colocate={str(config.cluster.colocate).lower()}"
    )
