"""reasoning-gym as a data source and a grader, against the real library."""

import asyncio
import json
import sys

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

import tiny
from rl_config import ConfigError, RewardConfig, RewardFunctionConfig, load_config
from rl_config.support.reasoning_gym import dumps
from rl_reward import RewardLoop, Sample
from rl_reward.graders.gym import SANDBOXED, GymGrader
from rl_trainer import train
from rl_trainer.data import read_rows

TASKS = sorted(DATASETS.keys() - {"composite"})
CONFIG = RewardConfig(functions=[RewardFunctionConfig(name="data_source")], workers=1, timeout_seconds=120)
# The sympy tasks' imports are slow on a busy machine.
CONFIG.sandbox.timeout_seconds = 60
MARK = "987654"
compiled = []
sys.addaudithook(lambda event, details: compiled.append(str(details[0])) if event == "compile" else None)


def rows(source, key="data.train"):
    return [row.values for row in read_rows([f"reasoning-gym:{source}"], key)]


def first(task):
    """The library's data set, its first entry, and the row of that."""
    dataset = reasoning_gym.create_dataset(task, seed=1, size=1)
    entry = dataset[0]
    stored = dumps({"settings": {"seed": 1}, "entry": entry})
    return dataset, entry, {"data_source": f"reasoning-gym:{task}", "reasoning_gym": stored}


@pytest.fixture(scope="module")
def grade():
    return GymGrader(CONFIG)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_scores_as_the_library_does_and_evaluates_an_answer_only_in_the_sandbox(grade, task):
    dataset, entry, row = first(task)
    evaluates = False
    for answer in filter(None, [entry["answer"], f"[{MARK}]", *[f"x*{MARK}"] * (task not in SANDBOXED)]):
        compiled.clear()
        ours = grade(f"So: <answer>{answer}</answer>", row)
        assert not any(text.strip("b'") == answer for text in compiled)
        compiled.clear()
        try:
            theirs = dataset.score_answer(answer.strip(), entry)
        except (AttributeError, TypeError, ValueError):
            theirs = 0
        assert ours == theirs
        evaluates |= any(MARK in text for text in compiled)
    assert evaluates == (task in SANDBOXED)


def test_an_answer_that_is_a_program_sets_no_score_and_touches_no_file(grade, tmp_path):
    forge = "print('\\n' + __import__('sys').modules['__main__'].sys._getframe(2).f_locals['job']['token'], 1.0)"
    for task in ("n_queens", "countdown"):
        dataset, entry, row = first(task)
        write = f"open({str(tmp_path / task)!r}, 'w').close()"
        for answer in (write, f"({forge}, __import__('os')._exit(0))"):
            assert grade(answer, row) <= 0.01
        assert not (tmp_path / task).exists()
        # The library by itself does run it.
        dataset.score_answer(write, entry)
        assert (tmp_path / task).exists()


def test_the_answer_is_the_last_tag_or_box_or_a_whole_reply(grade):
    _, entry, row = first("chain_sum")
    right = entry["answer"]
    for reply in (f"<answer>x</answer> No: <answer>\n{right}\n</answer>", rf"It is \boxed{{{right}}}.", f" {right}\n"):
        assert grade(reply, row) == 1
    assert [grade(reply, row, truncated=True) for reply in (right, f"<answer>{right}</answer> and")] == [0, 1]


def test_a_source_is_seeded_and_its_splits_and_seeds_share_no_rows(monkeypatch):
    settings = "?size=20&min_terms=3&max_terms=3&min_digits=3"
    training = rows(f"chain_sum{settings}")
    expected = reasoning_gym.create_dataset("chain_sum", seed=0, size=20, min_terms=3, max_terms=3, min_digits=3)
    assert [(row["prompt"], row["answer"]) for row in training] == [(e["question"], e["answer"]) for e in expected]
    others = rows(f"chain_sum{settings}", "data.val") + rows(f"chain_sum:train{settings}&seed=1", "data.val")
    assert len({row["prompt"] for row in training + others}) == 60


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sun", "no task `chain_sun`. The nearest are: chain_sum"),
        ("chain_sum?terms=2", "no setting `terms`.*min_terms"),
        ("chain_sum?min_terms=0", "min_terms must be positive"),
        ("chain_sum?size=0", "`size` must be a whole number"),
        ("chain_sum:val", "write reasoning-gym:chain_sum:val as"),
    ],
)
def test_a_bad_source_is_refused_by_key(source, message):
    with pytest.raises(ConfigError, match=rf"^data\.train: .*{message}"):
        rows(source)


def test_a_loop_grades_in_the_sandbox_and_only_tasks_that_need_it_are_refused_without(tmp_path, monkeypatch):
    def sample(task):
        _, entry, row = first(task)
        return Sample(prompt="Q", completion=f"<answer>{entry['answer']}</answer>", answer=entry["answer"], row=row)

    plain, evaluated = sample("chain_sum"), sample("spiral_matrix")
    with RewardLoop(CONFIG) as loop:
        assert [(s.reward, s.passed) for s in asyncio.run(loop.score([plain, evaluated]))] == [(1, True)] * 2
        monkeypatch.setenv("PATH", str(tmp_path))
        loop.check([("row 1", plain)])
        with pytest.raises(ConfigError, match=r"row 2: .*apt install bubblewrap"):
            loop.check([("row 1", plain), ("row 2", evaluated)])


def test_a_run_trains_on_a_task_with_no_reward_named(tmp_path):
    settings = {
        "model": {"path": tiny.model_path()},
        "data": {"train": "reasoning-gym:chain_sum?size=4&max_terms=2"},
        "reward": {"workers": 1},
        "rollout": {"samples_per_prompt": 2, "max_new_tokens": 4},
        "trainer": {"steps": 1, "prompts_per_step": 2, "output_dir": str(tmp_path / "run")},
    }
    train(load_config(settings))
    samples = [json.loads(line) for line in (tmp_path / "run/samples/step-000001.jsonl").read_text().splitlines()]
    assert len(samples) == 4
    assert all(0 <= sample["reward"] <= 1 and "arithmetic" in str(sample["prompt"]) for sample in samples)
