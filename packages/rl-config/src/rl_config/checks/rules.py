"""Rules that go beyond one value's type and bounds."""

from rl_config.backends import BACKENDS, ENTRY_POINTS
from rl_config.checks.algorithm import check_algorithm
from rl_config.checks.features import check_features, check_quantized_sampler
from rl_config.checks.layout import check_layout
from rl_config.checks.reward import check_reward
from rl_config.checks.sources import check_sources
from rl_config.critic import critic_settings, has_critic
from rl_config.errors import ConfigError
from rl_config.keys import lookup, walk, with_values
from rl_config.roles import has_sampler
from rl_config.schema import Config
from rl_config.sections.data import DataConfig
from rl_config.sections.engine import EngineConfig
from rl_config.sections.model import LoraConfig
from rl_config.sections.rollout import RolloutConfig
from rl_config.serving import check_servers, check_serving, sampler_of, servings
from rl_config.values import parse_options


def require(config: Config, *keys: str) -> None:
    """Raises a `ConfigError` for the first of these dotted keys that is null or empty."""
    for key in keys:
        if lookup(config, key) in (None, "", [], {}):
            raise ConfigError(f"{key} is required. {dict(walk())[key].help}")


def with_sampler(config: Config, backend: str) -> Config:
    """A copy in which `rollout.backend=auto` is settled. Refuses the settings that this backend can't honour."""
    settled = with_values(config, {"rollout.backend": backend})
    if backend != sampler_of(config).backend:
        _check_temperatures(settled)
        check_serving(sampler_of(settled), config.actor.devices)
    return settled


def check(config: Config) -> None:
    trainer, lora = config.trainer, config.model.lora
    if trainer.replay and trainer.mode != "train_only":
        raise ConfigError(f"trainer.replay is only for trainer.mode=train_only, not {trainer.mode}.")
    if trainer.keep_best and not trainer.keep_best.startswith("val/"):
        raise ConfigError(f"trainer.keep_best={trainer.keep_best} must be a validation metric, such as val/reward.")
    if not lora.rank and lora != LoraConfig():
        raise ConfigError(f"model.lora.{'alpha' if lora.alpha else 'targets'} needs a model.lora.rank above 0.")
    if trainer.mode != "rollout_only":
        check_features(config.model, config.actor, "actor")
    check_quantized_sampler(config)
    check_algorithm(config)
    check_sources(config)
    check_reward(config.reward)
    _check_rollout(config.rollout)
    check_servers(config.rollout, sampler_of(config))
    _check_episodes(config.rollout, config.data)
    _check_template(config)
    _check_temperatures(config)
    for serving in servings(config):
        check_serving(serving, config.actor.devices)
    _check_engine(config.actor, "actor")
    if has_critic(config):
        _check_critic(config)


def _check_critic(config: Config) -> None:
    model, critic = critic_settings(config)
    if not model.path and config.model.path:
        raise ConfigError("critic.model.path is empty. Leave it out to start the critic from model.path.")
    if critic.devices != config.actor.devices:
        raise ConfigError(
            f"critic.devices={critic.devices} must equal actor.devices={config.actor.devices}, which it shares."
        )
    check_features(model, critic, "critic")
    _check_engine(critic, "critic")


def _check_rollout(rollout: RolloutConfig) -> None:
    if "" in rollout.stop:
        raise ConfigError("rollout.stop has an empty string, which would end every response at once.")


def _check_episodes(rollout: RolloutConfig, data: DataConfig) -> None:
    used = [name for name in ("agent", "tools", "environment") if getattr(rollout, name)]
    if rollout.agent and len(used) > 1:
        raise ConfigError(f"rollout.agent runs its own tools, so it can't be used with rollout.{used[1]}.")
    if rollout.agent and data.system_prompt:
        raise ConfigError("data.system_prompt would be ignored: rollout.agent writes its own messages. Put it there.")
    if used and data.chat_template is False:
        raise ConfigError(f"rollout.{used[0]} needs the chat template, so data.chat_template can't be false.")


def _check_template(config: Config) -> None:
    for key in ("model.chat_template", "data.chat_template_kwargs", "data.continue_final_message"):
        if lookup(config, key) and config.data.chat_template is False:
            raise ConfigError(f"{key} would be ignored, since data.chat_template is false.")


def _check_temperatures(config: Config) -> None:
    capabilities = sampler_of(config).capabilities
    # Any server may be sampled from. Only one that takes weight updates is known to be the backend's own.
    if not has_sampler(config) or (capabilities.external and config.trainer.mode == "rollout_only"):
        return
    for key in ("rollout.temperature", "trainer.eval_temperature"):
        capabilities.check_temperature(lookup(config, key), key)


def _check_engine(engine: EngineConfig, key: str) -> None:
    check_layout(engine, key)
    if engine.backend in BACKENDS:
        parse_options(BACKENDS[engine.backend].options, engine.options, f"{key}.options")
    else:
        _check_installed(engine.backend, key)


def _check_installed(backend: str, key: str) -> None:
    from importlib.metadata import entry_points  # Slow to import, and only other packages' backends need it.

    installed = sorted({*BACKENDS, *entry_points(group=ENTRY_POINTS).names})
    if backend not in installed:
        raise ConfigError(
            f"{key}.backend={backend} is not available. Installed backends: {', '.join(installed)}. "
            f"A package adds one through the entry point group {ENTRY_POINTS}."
        )
