"""Sampling that runs ahead of training."""

import os
import signal

import pytest

from rl_trainer import Interrupted
from rl_trainer.algorithms.update import Updater
from rl_trainer.run.files import read_lines

AHEAD = [
    "algorithm.max_staleness=2",
    "trainer.steps=7",
    "rollout.max_new_tokens=40",
    "rollout.options.max_sequences=12",
]


def prompts(folder):
    return [[line["prompt"] for line in read_lines(file)] for file in sorted((folder / "samples").iterdir())]


@pytest.mark.parametrize("own_weights", ["false", "true"])
def test_a_sample_goes_on_under_new_weights_and_none_is_older_than_the_bound(run, monkeypatch, own_weights):
    batches, update = [], Updater.update
    monkeypatch.setattr(
        Updater, "update", lambda self, batch, step: (batches.append(batch), update(self, batch, step))[1]
    )
    history = run(*AHEAD, "data.val=[]", "actor.optimizer.lr=0", f"actor.offload_weights={own_weights}")
    assert history[0]["rollout/staleness"] == 0 < max(line["rollout/staleness"] for line in history) <= 2
    for step, batch in enumerate(batches, 1):
        assert all(step - 3 <= version < step for spans in batch["versions"] for _, version in spans)
    assert any(len(spans) > 1 for batch in batches for spans in batch["versions"])
    # The weights stand still, so a sample that was cut and continued must have the log-probs of a whole one.
    assert max(line["rollout/logprob_gap"] for line in history) < 1e-4


def test_a_resume_neither_loses_nor_repeats_the_prompts_that_were_in_flight(run, project, monkeypatch):
    update = Updater.update

    def interrupting(self, batch, step):
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(self, batch, step)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # noqa: PT012
        patch.setattr(Updater, "update", interrupting)
        run(*AHEAD)
    assert [line["step"] for line in run(*AHEAD)] == list(range(8))
    run("trainer.steps=7", name="on-policy")
    assert prompts(project / "run") == prompts(project / "on-policy")
