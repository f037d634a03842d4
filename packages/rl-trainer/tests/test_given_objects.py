"""Tools, environments and agents that a program gives to `train` and `evaluate` as objects."""

import os

import pytest

from projects import run_project, write_project
from rl_config import ConfigError, load_config
from rl_config.support.process import descendants
from rl_trainer import evaluate, load_prompts


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def test_an_environment_from_a_closure_is_trained_on_and_rewards_get_its_copy(project):
    points, before = 3, set(descendants(os.getpid()))

    class Game:
        def reset(self, answer):
            self.points = points + int(answer)
            return "play"

        def step(self, text):
            return "", 0, True

        def close(self):
            self.points = None

    def from_game(environments, completions):
        return [game.points + len(text) / 1000 for game, text in zip(environments, completions, strict=True)]

    rows = [{"answer": "1"}, {"answer": "1"}]
    given = {"environment": Game, "rewards": from_game, "val_rows": rows}
    history = run_project(project, "trainer.steps=1", "data.train=[]", train_rows=rows, **given)
    assert 4 <= history[-1]["reward/mean"] < 4.2
    assert set(descendants(os.getpid())) <= before

    stored = load_config(project / "run/config.yaml", [f"data.train={project}/train.jsonl"])
    assert stored.rollout.environment == "<object>:Game"
    assert evaluate(stored, **given)["val/reward"] >= 3
    with pytest.raises(ConfigError, match="`Game` was given to `train` as an object"):
        load_prompts(stored)


def test_objects_that_a_run_would_ignore_are_refused_and_leave_no_process(project):
    def look():
        return "seen"

    before = set(descendants(os.getpid()))
    refusals = {
        "Both `environment` and": (["rollout.environment=game.py:Game"], {"environment": look}),
        "samples nothing": (["trainer.mode=train_only", "trainer.replay=batches"], {"tools": [look]}),
        "goes in rollout.agent": ([], {"agent": "agent.py:solve"}),
        "must be a list": ([], {"tools": look}),
        "max_prompt_tokens": (["data.max_prompt_tokens=1"], {"tools": [look]}),
    }
    for message, (overrides, given) in refusals.items():
        with pytest.raises(ConfigError, match=message) as refusal:
            run_project(project, *overrides, **given)
        # The error's traceback still holds the agent loop, so only a `close` can have ended its host.
        assert set(descendants(os.getpid())) <= before, refusal
