"""Warnings, explained failures and the best checkpoint."""

import pytest
import torch

from rl_config import ConfigError, load_config
from rl_engines import FsdpEngine
from rl_rollout import LocalSampler
from rl_trainer import TrainingError
from rl_trainer.watch import Watch

HEALTHY = {
    "reward/mean": 0.5,
    "reward/std": 0.2,
    "response/truncated": 0.1,
    "rollout/entropy": 1.0,
    "rollout/logprob_gap": 0.02,
    "rollout/staleness": 0,
    "actor/trained_samples": 8,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, []),
        ({"actor/trained_samples": 0}, ["Nothing was learnt in steps 6 to 10", "rollout.samples_per_prompt"]),
        ({"response/truncated": 0.9}, ["were truncated", "rollout.max_new_tokens"]),
        ({"rollout/entropy": 0.01}, ["Entropy has collapsed", "algorithm.entropy_coef"]),
        ({"rollout/logprob_gap": 0.3}, ["drifted apart", "model.dtype"]),
        ({"rollout/logprob_gap": 0.3, "rollout/staleness": 2}, []),
        ({"rollout/logprob_gap": 0.9, "rollout/staleness": 2}, ["drifted apart", "algorithm.max_staleness"]),
    ],
)
def test_a_run_that_goes_wrong_is_told_once_what_to_change(caplog, change, words):
    watch = Watch(load_config())
    for step in range(1, 20):
        watch.stepped(step, HEALTHY | change if step > 5 else HEALTHY)
    assert len(caplog.records) == bool(words)
    assert all(word in caplog.text for word in words)


@pytest.mark.parametrize(
    ("owner", "method", "message"),
    [
        (FsdpEngine, "__init__", r"in start-up.*actor\.devices"),
        (LocalSampler, "_step", r"in sampling.*rollout\.memory_fraction"),
        (FsdpEngine, "forward_backward", r"in training.*actor\.max_tokens_per_micro_batch"),
    ],
)
def test_a_lack_of_memory_names_the_phase_and_the_keys(run, monkeypatch, owner, method, message):
    monkeypatch.setattr(owner, method, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrainingError, match=f"^Out of memory {message}"):
        run()


def test_the_best_checkpoint_is_kept_and_validation_is_grouped_by_source(run, project):
    def peaks(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    rows = [{"prompt": "a", "data_source": "first/set"}, {"prompt": "b", "data_source": "second"}]
    settings = ["trainer={steps: 5, eval_every: 1, keep_checkpoints: 1, keep_best: val/second/reward}"]
    history = run(*settings, rewards=peaks, val_rows=rows)
    assert sorted(path.name for path in (project / "run" / "checkpoints").iterdir()) == ["step-000002", "step-000005"]
    assert history[-1]["val/first/set/reward"] == history[-1]["val/reward"] == -3
    with pytest.raises(ConfigError, match=r"trainer\.keep_best=val/exact is not among .* val/reward"):
        run("trainer.keep_best=val/exact", name="misspelt")
