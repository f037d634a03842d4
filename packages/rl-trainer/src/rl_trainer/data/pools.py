"""The parts of the training data that each have a share of the prompts, and an order of their own."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from rl_config import Config, ConfigError, source_weights
from rl_trainer.data.examples import Example

ALL_ROWS = ""
"""The name of the only pool of data without weights."""


@dataclass(frozen=True)
class Pool:
    """A source with a weight, or else all of the rows."""

    name: str
    examples: Sequence[Example]
    first: int = 0
    """The index of its first row among all."""
    share: Fraction = Fraction(1)

    @property
    def indices(self) -> range:
        return range(self.first, self.first + len(self.examples))


def weighted_parts(config: Config, examples: Sequence[Example]) -> dict[str, list[Example]]:
    """The examples of each source of `data.train`. Empty if those have no weights."""
    if not source_weights(config):
        return {}
    return {str(name): list(part) for name, part in itertools.groupby(examples, lambda example: example.source_name)}


def pools_of(config: Config, examples: Sequence[Example]) -> list[Pool]:
    """`examples` are those of `data.train` that weren't dropped."""
    if not (parts := weighted_parts(config, examples)):
        return [Pool(ALL_ROWS, examples)] if examples else []
    # As they were written, so that 0.1 of 10 prompts is exactly one.
    weights = {name: Fraction(str(weight)) for name, weight in source_weights(config).items()}
    if empty := [name for name, weight in weights.items() if weight and name not in parts]:
        raise ConfigError(
            f"data.train: every row of the source `{empty[0]}` is too long, so it can't have its share. "
            "Raise the limit, or give it the weight 0."
        )
    pools, first = [], 0
    for name, part in parts.items():
        pools.append(Pool(name, part, first, weights[name] / sum(weights.values())))
        first += len(part)
    return pools
