"""The options that the built-in samplers share, which are all that the `local` one has."""

from dataclasses import dataclass

from rl_config.fields import setting


@dataclass(kw_only=True)
class LocalSamplerOptions:
    """`rollout.options` of the `local` backend. `vllm` takes them too, under the same names."""

    max_sequences: int | None = setting(
        None, "The most samples that a replica decodes at once. Null: as many as memory allows.", at_least=1
    )
