"""Rules for the sources of the data, and for the curriculum."""

from collections.abc import Collection, Mapping

from rl_config.errors import ConfigError
from rl_config.roles import is_offline
from rl_config.schema import Config
from rl_config.sections.data import SourceConfig
from rl_config.sources import (
    EPISODE_KEYS,
    as_sources,
    named_sources,
    paths_of,
    reward_sources,
    source_settings,
    source_weights,
    stated_settings,
)


def check_sources(config: Config) -> None:
    for split in ("train", "val"):
        _check_entries(getattr(config.data, split), f"data.{split}")
    train, val = named_sources(config, "train"), named_sources(config, "val")
    if (weights := source_weights(config)) and not any(weights.values()):
        raise ConfigError("data.train: every weight is 0, so there is nothing to train on.")
    for index, (name, source) in enumerate(val.items()):
        # `val: ${data.train}` brings the weights along.
        if source.weight is not None and source.weight != weights.get(name):
            raise ConfigError(f"data.val.{index}.weight would be ignored: validation takes each row once. Remove it.")
    _check_settings(config)
    # The rows of plain paths may name sources of their own, which are known only once they are read.
    if train and (val or not config.data.val):
        check_reward_sources(config, ())
    _check_curriculum(config)


def check_reward_sources(config: Config, in_rows: Collection[str]) -> None:
    """Refuses a reward for a source that neither the config nor the rows have."""
    known = sorted({*named_sources(config, "train"), *named_sources(config, "val"), *in_rows})
    for key, names in reward_sources(config).items():
        if unknown := [name for name in names if name not in known]:
            advice = "No source has a name. Give one with `{path: ..., name: ...}` in data.train."
            if known:
                advice = f"The sources are: {', '.join(known[:20])}{', ...' if known[20:] else '.'}"
            raise ConfigError(f"{key}.sources names `{unknown[0]}`, which is no source of the data. {advice}")


def _check_entries(entries: list[str | SourceConfig], key: str) -> None:
    for index, entry in enumerate(entries):
        if isinstance(entry, str):
            continue
        if not (paths_of(entry) and all(paths_of(entry))):
            raise ConfigError(f"{key}.{index}.path is empty.")
        if entry.name is not None and not (entry.name.strip() and entry.name.isprintable()):
            raise ConfigError(f"{key}.{index}.name is part of the names of metrics, so it can't be {entry.name!r}.")
    names = [source.name for source in as_sources(entries)]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ConfigError(
                f"{key}.{names.index(name)} and {key}.{index} both have the name `{name}`. Give each its own `name`, "
                "or make them one source with a list as its `path`."
            )


def _check_settings(config: Config) -> None:
    """Checks the settings that a source has in the place of the run's."""
    merged = source_settings(config)
    for split in ("train", "val"):
        for index, (name, source) in enumerate(named_sources(config, split).items()):
            for key, value in stated_settings(source).items():
                if problem := _problem_of(config, key, value, merged[name]):
                    raise ConfigError(f"data.{split}.{index}.{key} {problem}.")


def _problem_of(config: Config, key: str, value: object, settings: Mapping[str, object]) -> str | None:
    """What is wrong with one setting of a source, or None. `settings` has all those of the source's name."""
    if value != settings[key]:
        return "differs from that of the source of this name in data.train. Leave it out, or choose another name"
    algorithm = config.algorithm.name
    if is_offline(config) and key != "prompt_key" and (key, algorithm) != ("answer_key", "sft"):
        return f"isn't read with algorithm.name={algorithm}"
    if key in EPISODE_KEYS and config.data.chat_template is False:
        return "needs the chat template, so data.chat_template can't be false"
    has_agent = "agent" in settings if settings.keys() & EPISODE_KEYS else config.rollout.agent
    if key in ("tools", "environment", "system_prompt") and value and has_agent:
        return "can't be used with the source's agent, which writes its own messages and runs its own tools"
    return None


def _check_curriculum(config: Config) -> None:
    curriculum = config.data.curriculum
    if curriculum is None:
        if config.data.curriculum_kwargs:
            raise ConfigError("data.curriculum_kwargs needs a data.curriculum.")
    elif curriculum != "adaptive":
        if ":" not in curriculum:
            raise ConfigError(f"data.curriculum={curriculum} is unknown. Use `adaptive` or `file.py:Class`.")
    elif is_offline(config):
        raise ConfigError(
            f"data.curriculum=adaptive follows rewards, and algorithm.name={config.algorithm.name} has none."
        )
    elif config.rollout.samples_per_prompt == 1:
        raise ConfigError(
            "data.curriculum=adaptive compares the samples of one prompt, so rollout.samples_per_prompt must be at "
            "least 2."
        )
