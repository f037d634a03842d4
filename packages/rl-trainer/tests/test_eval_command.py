"""`rl eval` on tiny models."""

import json

import pytest

import tiny
from rl_config import ConfigError, load_config
from rl_trainer import TrainingError, evaluate
from rl_trainer.run.files import read_lines

GROUP_REWARD = """
def score(args, samples):
    return [{"score": 0, "compared": len(samples)} for _ in samples]
"""


@pytest.fixture
def score(project):
    def score(*overrides, **arguments):
        given = ["reward.functions=[]"] if "rewards" in arguments else []
        return evaluate(load_config(project / "config.yaml", [*given, *overrides]), **arguments)

    return score


def test_a_format_bonus_is_no_pass_unless_the_total_is_asked_for(score):
    rewards = "reward.functions=[exact_match, {name: regex, kwargs: {pattern: '^'}}]"
    found = score(rewards)
    assert (found["val/reward"], found["val/pass@1"], found["val/regex"]) == (1, 0, 1)
    assert score(rewards, pass_reward=1)["val/pass@1"] == 1


def test_only_rows_beyond_the_context_are_dropped_and_they_are_counted(score, run):
    rows = [{"prompt": "a" * size} for size in (1, 30, 100_000)]
    found = score("data.max_prompt_tokens=14", val_rows=rows)
    assert (found["val/scored"], found["val/dropped"]) == (2, 1)
    first = run("data.max_prompt_tokens=14", "trainer.steps=1", val_rows=rows)[0]
    assert (first["val/scored"], first["val/dropped"]) == (2, 1)


def test_a_group_reward_gets_a_prompts_samples_or_a_warning(score, project, caplog):
    (project / "group.py").write_text(GROUP_REWARD)
    settings = [f"reward.functions={project}/group.py:score", "trainer.eval_temperature=1"]
    assert score(*settings, samples=4)["val/compared"] == 4
    assert "as a group" not in caplog.text
    assert score(*settings)["val/compared"] == 1
    assert "Reward `score` is given a prompt's samples as a group" in caplog.text


def test_the_samples_are_written_also_when_all_fail_and_nothing_is_overwritten(score, project):
    found = score()
    with pytest.raises(TrainingError, match=r"(?s)3 failed.*ZeroDivisionError"):
        score(rewards=lambda completion: 1 / 0)
    good, bad = (read_lines(project / "run" / "eval" / name / "samples.jsonl") for name in ("001", "002"))
    assert sum(line["reward"] for line in good) / 3 == pytest.approx(found["val/reward"])
    assert [line["completion"] for line in bad] == [line["completion"] for line in good]
    assert all("ZeroDivisionError" in line["error"] and not line["passed"] for line in bad)
    with pytest.raises(ConfigError, match="--output"):
        score(output=project / "run" / "eval" / "001")


def test_a_checkpoint_against_the_base_gives_what_the_run_validated(rl, run, project):
    history = run("actor.optimizer.lr=3e-2", "trainer.eval_every=1", "trainer.save_every=1")
    arguments = ["model.path=run/checkpoints/step-000001", "--against", tiny.model_path(), "--output", "out"]
    status, out, _ = rl("eval", "config.yaml", "--json", *arguments)
    found = json.loads(out)
    assert (status, found["val/reward"], found["against/reward"]) == (0, *(history[n]["val/reward"] for n in (1, 0)))
    new, old = (read_lines(project / "out" / name) for name in ("samples.jsonl", "against.jsonl"))
    gains = [a["reward"] - b["reward"] for a, b in zip(new, old, strict=True)]
    assert 0 != found["difference/reward"] == pytest.approx(sum(gains) / 3)
    assert min(gains) - 1e-9 <= found["difference/reward/low"] < found["difference/reward/high"] <= max(gains) + 1e-9
    assert json.loads((project / "out" / "metrics.json").read_text()) == found


def test_an_adapter_scores_as_the_run_that_trained_it(score, run, project):
    history = run("model.lora.rank=4", "actor.optimizer.lr=5e-2")
    found = score(f"model.path={project}/run/model/adapter")
    assert found["val/reward"] == history[-1]["val/reward"] != history[0]["val/reward"]


def test_a_missing_second_model_is_named_before_anything_is_sampled(rl, project):
    status, _, err = rl("eval", "config.yaml", "--against", "./nowhere")
    assert (status, "--against" in err, (project / "run" / "eval").exists()) == (2, True, False)
