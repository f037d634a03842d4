"""What follows from a row's source: the settings that it is read with, and the rewards that score it."""

import logging
from collections.abc import Callable, Container, Iterable

from rl_config import Config, ConfigError, reward_sources, source_configs
from rl_trainer.data.examples import Example
from rl_trainer.data.rows import Row

log = logging.getLogger(__name__)

_NO_SOURCE = (
    "Give its file a name with `{path: ..., name: ...}`, or the row a column `source` that names one of the sources."
)


def configs_by_source(config: Config) -> dict[str | None, Config]:
    """The config of each source that has settings of its own, and under None that of all other rows."""
    return dict([(None, config), *source_configs(config).items()])


def by_settings[R: (Row, Example)](items: Iterable[R], names: Container[str | None]) -> dict[str | None, list[R]]:
    """The items of each of these sources, and under None all others."""
    parts: dict[str | None, list[R]] = {}
    for item in items:
        parts.setdefault(item.source_name if item.source_name in names else None, []).append(item)
    return parts


def per_source[E](config: Config, rows: list[Row], convert: Callable[[Config, list[Row]], list[E]]) -> list[E]:
    """What `convert` makes of each row, in order. It gets the rows of a source with the config of that source."""
    configs = configs_by_source(config)
    if len(configs) == 1:
        return convert(config, rows)
    made = {name: iter(convert(configs[name], part)) for name, part in by_settings(rows, configs).items()}
    return [next(made[row.source_name if row.source_name in configs else None]) for row in rows]


def check_scored(config: Config, examples: Iterable[Example], *, has_other_reward: bool) -> None:
    """Refuses a source that no reward lists. `has_other_reward` is for one outside the config, which scores all."""
    lists = list(reward_sources(config).values())
    configs = configs_by_source(config)
    if not any(lists) and len(configs) == 1:
        return
    first_rows: dict[tuple[str | None, str | None], str] = {}
    for example in examples:
        first_rows.setdefault((example.source, example.source_name), example.origin)
    for (source, name), origin in first_rows.items():
        rollout = configs.get(name, config).rollout
        scores_all = has_other_reward or not all(lists) or rollout.environment or rollout.agent
        if source is None and scores_all and any(lists):
            log.warning("%s belongs to no source, so no reward with `sources` scores it. %s", origin, _NO_SOURCE)
        elif source is None and not scores_all:
            raise ConfigError(
                f"No reward scores {origin}: it belongs to no source, and no reward is for all. {_NO_SOURCE}"
            )
        elif not (scores_all or any(source in names for names in lists)):
            raise ConfigError(
                f"No reward scores the source `{source}` ({origin}). Add it to a reward's `sources`, or add a reward "
                "without `sources`, which scores all."
            )
