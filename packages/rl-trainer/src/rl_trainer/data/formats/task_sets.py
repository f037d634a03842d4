"""The task sets of verifiers as a data source: `verifiers:NAME[?setting=value&...]`."""

from rl_config import Config, ConfigError, named_sources, paths_of, source_configs
from rl_config.support.task_sets import AGENT, PREFIX
from rl_trainer.data.formats.files import Records, numbered


def read_task_set(source: str, key: str) -> Records:
    from rl_rollout import task_set_rows

    return numbered(task_set_rows(source, key))


def check_task_set_agents(config: Config, split: str) -> None:
    """Only verifiers can play a task set's rows, and it can play no others."""
    entries, names, configs = getattr(config.data, split), list(named_sources(config, split)), source_configs(config)
    for index, entry in enumerate(entries):
        agent = (configs.get(names[index], config) if names else config).rollout.agent
        setting = f"data.{split}.{index}.agent" if names else "rollout.agent"
        for path in paths_of(entry):
            if path.startswith(PREFIX) and agent != AGENT:
                raise ConfigError(f"data.{split}: {path} is played by verifiers. Set {setting}={AGENT}.")
            if agent == AGENT and not path.startswith(PREFIX):
                raise ConfigError(
                    f"data.{split}: {path} is no task set, so the agent `{AGENT}` can't play it. "
                    f"To mix them, give `agent: {AGENT}` only to the sources that are."
                )
