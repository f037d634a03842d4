"""The settings of the `veomni` backend."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class VeOmniOptions:
    """`actor.options` of the `veomni` backend."""
