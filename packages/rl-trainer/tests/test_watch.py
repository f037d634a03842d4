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


def test_the_steps_before_a_resume_count(caplog):
    watch = Watch(load_config())
    watch.resumed([{"step": 0, "val/reward": 0}, *({"step": step, **HEALTHY} for step in range(1, 5))])
    watch.resumed({"step": step, **HEALTHY, "rollout/entropy": 0.01, "actor/loss": None} for step in range(5, 9))
    watch.stepped(9, HEALTHY | {"rollout/entropy": 0.01})
    assert "Entropy has collapsed, from 1 to 0.01 in steps 5 to 9" in caplog.text


@pytest.mark.parametrize(
    ("step", "answers", "rewards", "warns"),
    [
        (3, "aaaaaa", [1, 0] * 3, True),
        (0, "aaaaaa", [1, 0] * 3, False),
        (3, "aaaaab", [1, 0] * 3, False),
        (3, "aaaaaa", [1, None] * 3, False),
        (3, "aa", [1, 0], False),
    ],
)
def test_one_answer_to_every_prompt_is_pointed_out(caplog, step, answers, rewards, warns):
    records = [{"completion": answer, "reward": reward} for answer, reward in zip(answers, rewards, strict=True)]
    Watch(load_config()).validated(step, records)
    assert ("All 6 validation prompts got the same answer at step 3: a." in caplog.text) == warns
    assert len(caplog.records) == warns
