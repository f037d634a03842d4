"""Says in plain words when a run is going wrong, and which setting to change."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rl_config import Config, episode_keys
from rl_trainer.callbacks import Observer
from rl_trainer.run.display import excerpt
from rl_trainer.run.files import trained_lines

log = logging.getLogger(__name__)

_WINDOW = 5
_ENOUGH_PROMPTS = 5


class Watch(Observer):
    """Judges the last few steps, or all of a shorter run. Each warning is given once."""

    def __init__(self, config: Config, history: Iterable[Mapping[str, Any]] = ()) -> None:
        self._config, self._given = config, set[str]()
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)
        self._highest_entropy = 0.0
        for line in trained_lines(history):
            self._remember(line)

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        self._remember(metrics)
        if len(self._recent) == _WINDOW or step == self._config.trainer.steps:
            for kind, text in self._faults(f"in steps {step - len(self._recent) + 1} to {step}").items():
                self._warn(kind, text)

    def validated(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        """One answer for all may be what the task wants, but then it isn't better for some prompts than for others."""
        answers, rewards = ({record[name] for record in samples} for name in ("completion", "reward"))
        if step and len(samples) >= _ENOUGH_PROMPTS and len(answers) == 1 and len(rewards - {None}) > 1:
            self._warn(
                "constant",
                f"All {len(samples)} validation prompts got the same answer at step {step}: {excerpt(answers.pop())}. "
                "The model ignores its prompt. Lower actor.optimizer.lr, or give less credit for a wrong answer.",
            )

    def _remember(self, metrics: Mapping[str, float]) -> None:
        self._recent.append(metrics)
        self._highest_entropy = max(self._highest_entropy, metrics.get("rollout/entropy", 0))

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning("%s", text)

    def _faults(self, when: str) -> dict[str, str]:
        config, rollout, recent, faults = self._config, self._config.rollout, self._recent, {}

        def mean(name: str) -> float:
            return fmean(metrics.get(name, 0) for metrics in recent)

        # A critic trains on any rewards, so there only their spread shows whether they say anything.
        rewards = {metrics.get("reward/mean") for metrics in recent}
        flat = not mean("reward/std") and len(rewards) == 1 and None not in rewards
        if not config.algorithm.teacher and (flat or all(m.get("actor/trained_samples") == 0 for m in recent)):
            faults["signal"] = (
                f"Nothing was learnt {when}: within each group, all samples got the same reward. If that goes on, give "
                "partial credit, or raise rollout.samples_per_prompt, rollout.temperature or rollout.max_new_tokens."
            )
        if "signal" in faults and config.algorithm.mask_truncated and mean("response/truncated") == 1:
            faults["signal"] = (
                f"Nothing was learnt {when}: all samples were truncated, and algorithm.mask_truncated leaves those "
                "out. Raise rollout.max_new_tokens."
            )
        if (share := mean("response/truncated")) > 0.5:
            turns = ", or rollout.max_turns" if episode_keys(config) else ""
            faults["truncated"] = (
                f"{share:.0%} of the samples {when} were truncated. If their ends matter, raise "
                f"rollout.max_new_tokens, which is {rollout.max_new_tokens}{turns}."
            )
        entropies = [metrics["rollout/entropy"] for metrics in recent if "rollout/entropy" in metrics]
        if entropies and (entropy := fmean(entropies)) < min(self._highest_entropy / 10, 0.05):
            faults["entropy"] = (
                f"Entropy has collapsed, from {self._highest_entropy:.2g} to {entropy:.2g} {when}, so the samples "
                "hardly differ. Unless the task is solved, lower actor.optimizer.lr, or raise algorithm.entropy_coef."
            )
        limit = 0.01 if config.model.dtype == "float32" else 0.1
        remedy = "Run `rl check`, and try model.dtype=float32 or algorithm.correction=token."
        if mean("rollout/staleness"):
            limit, remedy = 0.5, "Lower algorithm.max_staleness or actor.optimizer.lr."
        if (gap := mean("rollout/logprob_gap")) > limit:
            faults["drift"] = f"Sampler and trainer have drifted apart by {gap:.2g} in log-prob {when}. {remedy}"
        if (share := mean("rollout/masked_fraction")) > 0.5:
            advice = "Widen its bounds"
            if self._config.algorithm.routing_replay != "sampler":
                advice += ", or for a mixture of experts set algorithm.routing_replay=sampler"
            faults["masked"] = f"algorithm.gap_masks took {share:.0%} of the tokens {when} out of the loss. {advice}."
        return faults
