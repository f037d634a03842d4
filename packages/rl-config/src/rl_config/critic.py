"""The critic's settings, which default to the policy's."""

from typing import Any

from rl_config.algorithm import algorithm_parts
from rl_config.schema import Config
from rl_config.sections.engine import EngineConfig
from rl_config.sections.model import ModelConfig
from rl_config.storage.trees import to_tree
from rl_config.values import parse_options

_CUTS = ("max_tokens_per_micro_batch", "micro_batch_size")


def has_critic(config: Config) -> bool:
    return algorithm_parts(config.algorithm).advantage == "gae"


def critic_settings(config: Config) -> tuple[ModelConfig, EngineConfig]:
    """The critic's model and engine: the policy's, with the changes that `critic` makes."""
    given = {name: value for name, value in to_tree(config.critic).items() if value is not None}
    del given["warmup_steps"]
    policy, changes = to_tree(config.model), given.pop("model")
    if changes.get("path", config.model.path) != config.model.path:
        policy["revision"] = None  # It names a commit of the policy's repository.
    model = parse_options(ModelConfig, _merged(policy, changes), "critic.model")
    inherited = to_tree(config.actor)
    if given.get("backend", config.actor.backend) != config.actor.backend:
        inherited |= {"parallel": {}, "options": {}}
    if given.keys() & _CUTS:
        inherited |= dict.fromkeys(_CUTS)
    return model, parse_options(EngineConfig, _merged(inherited, given), "critic")


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: _merged(base.get(name), value) for name, value in changes.items()}
