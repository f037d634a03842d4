"""The settings of `algorithm`, and the presets that fill in its parts."""

from dataclasses import MISSING, dataclass, replace
from typing import Any, Literal

from rl_config.fields import setting

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
Preset = Literal[
    "grpo",
    "dr_grpo",
    "dapo",
    "gspo",
    "cispo",
    "rloo",
    "remax",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "ppo",
    "sft",
    "dpo",
]
Auto = Literal["auto"]

GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline")
ADVANTAGES = (*GROUP_ADVANTAGES, "remax", "reinforce_pp", "gae")
LOSSES = ("ppo", "gspo", "cispo")
OFFLINE = ("sft", "dpo")
"""The algorithms that train on responses that the data holds."""


@dataclass(kw_only=True)
class GapMaskConfig:
    level: Literal["token", "seq-sum", "seq-mean", "seq-any"] = setting(
        "token", "Masks a token by its own gap, or a sample by its tokens' sum, their mean, or any one of them."
    )
    measure: Literal["ratio", "k2", "k3"] = setting(
        "ratio", "The trainer's probability over the sampler's, or an estimate of their KL."
    )
    high: float = setting(MISSING, "The upper bound. A token or sample above it is masked.", above=0)
    low: float | None = setting(None, "For `ratio`: the lower bound. Null: 1 over `high`.", at_least=0)


@dataclass(kw_only=True)
class AlgorithmConfig:
    name: Preset = setting("grpo", "The preset, which decides each part that is `auto`. `sft` and `dpo` have no parts.")
    advantage: str = setting("auto", f"`auto`, {', '.join(f'`{x}`' for x in ADVANTAGES)}, or `file.py:function`.")
    loss: str = setting("auto", f"`auto`, {', '.join(f'`{x}`' for x in LOSSES)}, or `file.py:function`.")
    aggregation: Auto | Aggregation = setting("auto", "How the tokens' losses are averaged over an update.")
    clip_low: Auto | float = setting("auto", "The ratio is clipped below 1 minus this.", at_least=0, at_most=1)
    clip_high: Auto | float = setting("auto", "The ratio is clipped above 1 plus this.", at_least=0)
    dual_clip: Auto | float | None = setting("auto", "Cap on the ratio at a negative advantage. Null: none.", above=1)
    resample_rounds: Auto | int = setting("auto", "Rounds in which groups without signal are replaced.", at_least=0)
    overlong_buffer: Auto | float = setting(
        "auto", "The last share of `rollout.max_new_tokens`, over which a penalty rises from 0.", at_least=0, at_most=1
    )
    overlong_penalty: float = setting(1.0, "That penalty at the full length.", at_least=0)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", at_least=0)
    updates_per_step: int = setting(1, "Optimizer updates in a step, each on its own share of the prompts.", at_least=1)
    epochs_per_step: int = setting(1, "Passes over a step's batch, each with `updates_per_step` updates.", at_least=1)
    mask_truncated: bool = setting(False, "Samples that were cut off count in their group's baseline, not in the loss.")
    kl_coef: float = setting(0.0, "Weight of the KL to the initial model. 0 loads no reference.", at_least=0)
    kl_in: Literal["loss", "reward"] = setting("loss", "Where the KL enters: the loss, or each token's reward.")
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = setting("auto", "`auto`: `k3` in the loss, `k1` in the reward.")
    kl_target: float | None = setting(
        None, "With `kl_in=reward`: the KL for each token toward which the weight adapts. Null: it is fixed.", above=0
    )
    kl_horizon: int = setting(10000, "Samples over which an adaptive weight changes by at most a fifth.", at_least=1)
    gamma: float = setting(1.0, "For `gae` and `reinforce_pp`: the discount for each token.", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "For `gae`: 0 trusts the critic, and 1 the rewards.", at_least=0, at_most=1)
    whiten_advantages: bool = setting(True, "For `gae`: scale a step's advantages to mean 0 and variance 1.")
    value_clip: float | None = setting(0.5, "How far a value gains by moving in a step. Null: no limit.", above=0)
    max_staleness: int = setting(0, "Steps that sampling may run ahead of training.", at_least=0)
    correction: Literal["auto", "none", "token", "sequence"] = setting(
        "auto", "Importance weights for the sampler's policy. `auto`: by `token` if `max_staleness` is above 0."
    )
    correction_cap: float = setting(2.0, "Those weights are truncated here.", at_least=1)
    gap_masks: list[GapMaskConfig] = setting([], "Rules that mask what sampler and trainer disagree on too much.")
    teacher: str | None = setting(None, "A model to distil from, with the policy's vocabulary: an id or a folder.")
    teacher_coef: float = setting(1.0, "Weight of the teacher's log-ratio in each token's advantage.", above=0)
    teacher_trust_remote_code: bool = setting(False, "Allow the Python code that comes with the teacher to run.")
    routing_replay: bool | Literal["sampler"] = setting(
        False, "Updates use the experts that the `sampler` chose, or with `true` those of the old log-probs' pass."
    )
    beta: float = setting(
        0.1, "For `dpo`: the scale of the log-ratios. Higher stays nearer the initial model.", above=0
    )
    reference: bool = setting(False, "For a loop of your own: load the initial model as `session.reference`.")


_COMMON = {
    "advantage": "grpo",
    "loss": "ppo",
    "aggregation": "token-mean",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "dual_clip": 3.0,
    "resample_rounds": 0,
    "overlong_buffer": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "resample_rounds": 10, "overlong_buffer": 0.2},
    "gspo": {"loss": "gspo", "aggregation": "seq-mean-token-mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 0.28},
    "rloo": {"advantage": "rloo"},
    "remax": {"advantage": "remax"},
    "reinforce_pp": {"advantage": "reinforce_pp"},
    "reinforce_pp_baseline": {"advantage": "reinforce_pp_baseline"},
    "ppo": {"advantage": "gae"},
    "sft": {},
    "dpo": {},
}


def algorithm_parts(config: AlgorithmConfig) -> AlgorithmConfig:
    """The same settings, with no part left `auto`."""
    defaults: dict[str, Any] = _COMMON | PRESETS[config.name]
    defaults["kl_estimator"] = "k3" if config.kl_in == "loss" else "k1"
    defaults["correction"] = "token" if config.max_staleness else "none"
    if (defaults["loss"] if config.loss == "auto" else config.loss) in ("gspo", "cispo"):
        defaults["dual_clip"] = None
    return replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) == "auto"})
