"""What a loop has done in one step, and the metrics that follow from that."""

import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rl_controller import Batch
from rl_trainer.metrics import Metrics
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.experience import Experience
from rl_trainer.sampling.metrics import training_metrics


@dataclass
class Step:
    number: int
    began: float = field(default_factory=time.perf_counter)
    records: list[dict[str, Any]] = field(default_factory=list)
    """The lines of its samples file."""
    updates: dict[str, list[Metrics]] = field(default_factory=dict)
    """By role, what each update returned."""
    logged: Metrics = field(default_factory=dict)
    sample_calls: int = 0
    sample_seconds: float = 0.0
    _sample_metrics: Metrics = field(default_factory=dict)
    _scored: list[Episode] = field(default_factory=list)
    _groups: int = 0
    _episodes: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.updates or self.logged)

    def add(self, experience: Experience) -> Batch:
        """Takes in what was sampled. Returns its batch, with groups and episodes numbered on from the earlier ones."""
        batch, records = experience.batch, experience.records
        if self.sample_calls:
            group_ids, episode_ids = batch["group_id"] + self._groups, batch["episode_id"] + self._episodes
            batch = batch.with_columns(group_id=group_ids, episode_id=episode_ids)
            records = [record | {"group": record["group"] + self._groups} for record in records]
        self.records += records
        self._groups, self._episodes = records[-1]["group"] + 1, len(self.records)
        self.sample_calls += 1
        if "reward" in batch:
            is_first = not self._scored
            self._scored += experience.episodes
            self._sample_metrics = experience.metrics if is_first else training_metrics(self._scored)
        return batch

    def metrics(self) -> Metrics:
        """Those of its samples, updates and times, and over them what the loop has logged."""
        metrics = dict(self._sample_metrics)
        for role, updates in self.updates.items():
            metrics[f"{role}/loss"] = fmean(update["loss"] for update in updates)
            metrics[f"{role}/grad_norm"] = fmean(update["grad_norm"] for update in updates)
            metrics[f"{role}/lr"] = updates[-1]["lr"]
        metrics |= self.logged
        seconds = time.perf_counter() - self.began
        if self.updates:
            metrics["time/update"] = seconds - self.sample_seconds
        if self.sample_calls:
            metrics["time/sample"] = self.sample_seconds
        return metrics | {"time/step": seconds}
