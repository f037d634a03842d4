"""Checks the sources of the rows against the rewards that are to score them."""

import logging
from collections.abc import Iterable

from rl_config import Config, ConfigError, reward_sources
from rl_trainer.data.examples import Example

log = logging.getLogger(__name__)

_NO_SOURCE = (
    "Give its file a name with `{path: ..., name: ...}`, or the row a column `source` that names one of the sources."
)


def check_scored(config: Config, examples: Iterable[Example], *, has_other_reward: bool) -> None:
    """Refuses a source that no reward lists. `has_other_reward` is for one outside the config, which scores all."""
    lists = list(reward_sources(config).values())
    if not any(lists):
        return
    scores_all = has_other_reward or not all(lists)
    first_rows: dict[str | None, str] = {}
    for example in examples:
        first_rows.setdefault(example.source, example.origin)
    for source, origin in first_rows.items():
        if source is None and scores_all:
            log.warning("%s belongs to no source, so no reward with `sources` scores it. %s", origin, _NO_SOURCE)
        elif source is None:
            raise ConfigError(
                f"No reward scores {origin}: it belongs to no source, and each has `sources`. {_NO_SOURCE}"
            )
        elif not (scores_all or any(source in names for names in lists)):
            raise ConfigError(
                f"No reward scores the source `{source}` ({origin}). Add it to a reward's `sources`, or add a reward "
                "without `sources`, which scores all."
            )
