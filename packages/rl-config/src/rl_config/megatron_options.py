"""The settings of the `megatron` backend."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class MegatronOptions:
    """`actor.options` of the `megatron` backend."""
