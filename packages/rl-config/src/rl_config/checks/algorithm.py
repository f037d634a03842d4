"""Refuses parts of an algorithm that contradict each other, or that nothing would read."""

from rl_config.algorithm import ADVANTAGES, GROUP_ADVANTAGES, LOSSES, OFFLINE, GapMaskConfig, algorithm_parts
from rl_config.errors import ConfigError
from rl_config.keys import is_section, lookup, settings_of, walk
from rl_config.schema import Config
from rl_config.sources import episode_keys

_DEFAULTS = Config()
_SAMPLING_SECTIONS = ("rollout", "reward", "algorithm", "critic")
_SAMPLING_KEYS = ("trainer.mode", "trainer.eval_temperature", "data.max_prompt_tokens", "cluster.colocate")
_READ_OFFLINE = ("algorithm.name", "algorithm.beta", "algorithm.reference")


def check_algorithm(config: Config) -> None:
    name = config.algorithm.name
    if name != "dpo" and _is_changed(config, "algorithm.beta"):
        hint = "" if name in OFFLINE else " The weight of the KL to the initial model is algorithm.kl_coef."
        raise ConfigError(f"algorithm.beta is only for algorithm.name=dpo, not {name}.{hint}")
    if name in OFFLINE:
        _check_offline(config)
        return
    if _is_changed(config, "data.max_tokens"):
        raise ConfigError(
            f"data.max_tokens is only for algorithm.name=sft or dpo, not {name}. "
            "Use data.max_prompt_tokens and rollout.max_new_tokens."
        )
    _check_online(config)


def _is_changed(config: Config, key: str) -> bool:
    return bool(lookup(config, key) != lookup(_DEFAULTS, key))


def _check_offline(config: Config) -> None:
    """SFT and DPO sample nothing and score nothing, so they read none of those settings."""
    name = config.algorithm.name
    keys = [*_SAMPLING_KEYS, *(["data.answer_key"] if name == "dpo" else [])]
    for section in _SAMPLING_SECTIONS:
        keys += _settings_below(section, settings_of(Config)[section].hint)
    if unread := [key for key in keys if key not in _READ_OFFLINE and _is_changed(config, key)]:
        hint = " The length of a row is limited by data.max_tokens." if "data.max_prompt_tokens" in unread else ""
        raise ConfigError(
            f"algorithm.name={name} trains on the responses in the data, and doesn't read {', '.join(unread)}. "
            f"Remove {'it' if len(unread) == 1 else 'them'}, and keep the settings of RL in a config of its own.{hint}"
        )


def _settings_below(key: str, hint: type) -> list[str]:
    """The keys of a section's values. A list counts as one value."""
    if not is_section(hint):
        return [key]
    return [below for name, x in settings_of(hint).items() for below in _settings_below(f"{key}.{name}", x.hint)]


def _check_online(config: Config) -> None:
    given, parts = config.algorithm, algorithm_parts(config.algorithm)

    def named(part: str) -> str:
        own = getattr(given, part)
        return f"algorithm.name={given.name}" if own == "auto" else f"algorithm.{part}={own}"

    for part, known in ("advantage", ADVANTAGES), ("loss", LOSSES):
        if getattr(parts, part) not in known and ":" not in getattr(parts, part):
            raise ConfigError(f"{named(part)} is unknown. Use one of {', '.join(known)}, or `file.py:function`.")
    if config.trainer.prompts_per_step % parts.updates_per_step:
        raise ConfigError(
            f"algorithm.updates_per_step={parts.updates_per_step} must divide "
            f"trainer.prompts_per_step={config.trainer.prompts_per_step}, "
            "so that each update has the same number of prompts."
        )
    if parts.kl_target and not (parts.kl_in == "reward" and parts.kl_coef):
        raise ConfigError(
            "algorithm.kl_target needs algorithm.kl_in=reward, and an algorithm.kl_coef above 0 to start from."
        )

    if config.rollout.samples_per_prompt == 1:
        reward = config.reward
        rewarded = reward.functions or reward.models or reward.services or episode_keys(config) - {"tools"}
        compares = parts.advantage in GROUP_ADVANTAGES and config.trainer.mode != "rollout_only"
        if (compares and (rewarded or not parts.teacher)) or parts.resample_rounds:
            raise ConfigError(
                f"{named('advantage' if compares else 'resample_rounds')} compares the samples of one prompt, "
                "so it learns nothing with rollout.samples_per_prompt=1. Use at least 2."
            )
    if parts.correction != "none" and (config.rollout.top_p < 1 or config.rollout.top_k):
        cause = f"algorithm.max_staleness={parts.max_staleness}" if given.correction == "auto" else named("correction")
        raise ConfigError(
            f"{cause} weighs tokens by the sampler's probabilities, which rollout.top_p and rollout.top_k would "
            "change. Use rollout.top_p=1 and rollout.top_k=0, or algorithm.correction=none."
        )
    for index, mask in enumerate(parts.gap_masks):
        _check_gap_mask(mask, f"algorithm.gap_masks.{index}")

    advantage, loss, gae = named("advantage"), named("loss"), parts.advantage == "gae"
    only_ppo = f"is only for algorithm.name=ppo or algorithm.advantage=gae, not {advantage}"
    # Each key with whether anything reads it, and what to say if nothing does.
    uses = {
        "critic.": (gae, f"{only_ppo}. Remove it, or pass critic=null"),
        "algorithm.gae_lambda": (gae, only_ppo),
        "algorithm.whiten_advantages": (gae, only_ppo),
        "algorithm.value_clip": (gae, only_ppo),
        "algorithm.gamma": (
            gae or parts.advantage == "reinforce_pp",
            f"is only for ppo and reinforce_pp, not {advantage}",
        ),
        "algorithm.dual_clip": (
            parts.dual_clip is None or parts.loss not in ("gspo", "cispo"),
            f"has no place in {loss}",
        ),
        "algorithm.kl_estimator": (parts.kl_coef, "needs an algorithm.kl_coef above 0"),
        "algorithm.overlong_penalty": (parts.overlong_buffer, "needs an algorithm.overlong_buffer above 0"),
        "algorithm.correction_cap": (parts.correction != "none", "needs algorithm.correction=token or sequence"),
        "algorithm.teacher_coef": (parts.teacher, "needs an algorithm.teacher"),
        "algorithm.teacher_trust_remote_code": (parts.teacher, "needs an algorithm.teacher"),
    }
    for key, setting in walk():
        used, problem = uses.get("critic." if key.startswith("critic.") else key, (True, ""))
        if not used and lookup(config, key) != setting.default():
            raise ConfigError(f"{key} {problem}.")


def _check_gap_mask(mask: GapMaskConfig, key: str) -> None:
    if mask.measure != "ratio":
        if mask.low is not None:
            raise ConfigError(f"{key}.low is only for {key}.measure=ratio. {mask.measure} is 0 at best.")
        return
    if mask.low is not None and mask.low > mask.high:
        raise ConfigError(f"{key}.low={mask.low} is above {key}.high={mask.high}. Swap them.")
    reason = "a ratio of 1, at which sampler and trainer agree"
    if mask.high <= 1:
        raise ConfigError(f"{key}.high={mask.high} must be above {reason}.")
    if mask.low is not None and mask.low >= 1:
        raise ConfigError(f"{key}.low={mask.low} must be below {reason}.")
