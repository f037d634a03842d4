"""The settings of the `veomni` backend."""

from dataclasses import dataclass

from rl_config.schema import FsdpOptions


@dataclass(kw_only=True)
class VeOmniOptions(FsdpOptions):
    """`actor.options` of the `veomni` backend. It shards with FSDP2 too, so it has the `fsdp` backend's settings."""
