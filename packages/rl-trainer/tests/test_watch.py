"""Warnings, explained failures and the best checkpoint."""

import logging

import pytest
import torch

from rl_config import ConfigError, load_config
from rl_engines import FsdpEngine
from rl_rollout import LocalSampler
from rl_trainer import TrainingError
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import read_lines
from rl_trainer.run.logs import redacted_logs
from rl_trainer.run.watch import Watch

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
        ({"rollout/masked_fraction": 0.9}, ["out of the loss", "algorithm.gap_masks"]),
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


@pytest.mark.parametrize(("owner", "method"), [(LocalSampler, "_step"), (FsdpEngine, "forward_backward")])
def test_a_lack_of_memory_loses_no_finished_step(run, project, monkeypatch, owner, method):
    usual = getattr(owner, method)

    def too_large(*arguments, **more):
        if (project / "run/samples/step-000002.jsonl").exists():
            torch.empty(2**60, dtype=torch.uint8)
        return usual(*arguments, **more)

    settings = "trainer.steps=4", "algorithm={kl_coef: 0.1, kl_in: reward, kl_target: 0.01, kl_horizon: 10}"
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, too_large)
        with pytest.raises(TrainingError, match=r"^Out of memory"):
            run(*settings)
    assert [path.name for path in (project / "run/checkpoints").iterdir()] == ["step-000002"]
    assert run(*settings) == run(*settings, name="unbroken")


@pytest.mark.parametrize(
    ("settings", "kept"), [("{steps: 4}", []), ("{steps: 2}", []), ("{steps: 4, save_every: 1}", [1])]
)
def test_divergence_exits_with_1_saves_nothing_and_is_in_the_report(rl, project, monkeypatch, settings, kept):
    monkeypatch.setattr("rl_trainer.session.models.learning_rate", lambda _, step, steps: 1e38 if step == 2 else 1e-3)
    status, out, err = rl("train", "config.yaml", f"trainer={settings}", "trainer.keep_checkpoints=1", "data.val=[]")
    assert (status, out, "Traceback" in err) == (1, "", False)
    assert err.splitlines()[-1].startswith("error: The run diverged: after step 2")
    assert Checkpoints(project / "run/checkpoints").steps() == kept
    assert not (project / "run/model").exists()
    assert "The run diverged" in (project / "run/report.html").read_text()
    assert "failed" in rl("report", "run")[1]


def test_a_checkpoint_whose_divergence_only_the_sampler_met_is_not_exported(rl, monkeypatch):
    monkeypatch.setattr("rl_trainer.session.models.learning_rate", lambda _, step, steps: 1e38 if step == 2 else 1e-3)
    monkeypatch.setattr("rl_trainer.session.lifecycle.Lifecycle._save_unless_diverged", lambda self: self._save())
    assert rl("train", "config.yaml", "trainer={steps: 3, save_every: 1}", "data.val=[]")[0] == 1
    status, out, err = rl("export", "run")
    assert (status, out, "step 2 gave logits" in err, "--step 1" in err) == (1, "", True, True)
    assert rl("export", "run", "--step", "1")[0] == 0


def test_weights_too_large_for_a_gradient_end_the_run_and_displace_no_sound_checkpoint(
    run, rl, project, monkeypatch, caplog
):
    monkeypatch.setattr("rl_trainer.session.models.learning_rate", lambda _, step, steps: 1e9 if step == 3 else 1e-3)
    with pytest.raises(TrainingError, match=r"no finite gradient in steps 4 to 5.*may have diverged"):
        run("trainer={steps: 5, save_every: 1}", "data.val=[]")
    assert Checkpoints(project / "run/checkpoints").steps()[0] == 2
    assert not (project / "run/model").exists()
    for step, warns in ("2", False), ("3", True):
        assert rl("export", "run", "--step", step)[0] == 0
        assert ("ended without a finite gradient" in caplog.text) == warns


def test_a_librarys_colours_are_dropped_and_other_escape_codes_are_spelled_out(caplog):
    with redacted_logs():
        logging.getLogger("library").warning("\x1b[1;38;5;208mLOAD REPORT\x1b[0m \x1b[2J")
    assert caplog.messages == [r"LOAD REPORT \u001b[2J"]


def test_warnings_are_kept_once_and_outlast_a_resume(run, project):
    for steps in (1, 2):
        run(f"trainer.steps={steps}", "data.max_prompt_tokens=14", rewards=lambda completion: 0)
    messages = [line["message"] for line in read_lines(project / "run/warnings.jsonl")]
    for words in ("data.train: dropped 2 of 6", "Nothing was learnt in steps 1 to 1"):
        assert sum(words in message for message in messages) == 1
        assert words in (project / "run/report.html").read_text()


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
    steps = [{"step": step, "time/step": 1, **HEALTHY} for step in range(1, 9)]
    steps[4:] = [line | {"rollout/entropy": 0.01, "actor/loss": None} for line in steps[4:]]
    watch = Watch(load_config(), [{"step": 0, "val/reward": 0}, *steps])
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
    Watch(load_config()).validated(step, {}, records)
    assert ("All 6 validation prompts got the same answer at step 3: a." in caplog.text) == warns
    assert len(caplog.records) == warns
