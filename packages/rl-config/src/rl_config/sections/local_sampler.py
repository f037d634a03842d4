"""The settings of the `local` sampler."""

from dataclasses import dataclass

from rl_config.fields import setting


@dataclass(kw_only=True)
class LocalSamplerOptions:
    """`rollout.options` of the `local` backend."""

    max_sequences: int | None = setting(
        None, "The most samples that are decoded at once. Null: as many as memory allows.", at_least=1
    )
