import json
import subprocess
import sys

import pytest


def test_train_ends_by_showing_answers_before_and_after(rl):
    status, out, err = rl("train", "config.yaml")
    assert status == 0
    assert [out.count(f"{word}: ") for word in ("prompt", "before", "after")] == [3, 3, 3]
    assert "val/reward: " in out
    assert all(text in err for text in ("step 2/2  reward ", " left"))


def test_eval_prints_the_metrics_of_step_0(rl, run):
    status, out, _ = rl("eval", "config.yaml", "--json", "data.train=[]")
    assert (status, {"step": 0, **json.loads(out)}) == (0, run()[0])


def test_preview_prints_each_kept_row_in_order(rl):
    status, out, _ = rl("preview", "config.yaml", "data.max_prompt_tokens=14", "--json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (status, [row["answer"] for row in rows]) == (0, ["0", "1", "3", "5"])
    assert rows[0] == {
        "prompt": [{"role": "user", "content": "a"}],
        "answer": "0",
        "text": "<s>u:a</s>\na:",
        "tokens": 8,
    }
    assert "6 prompts of 8 to 19 tokens" in rl("preview", "config.yaml")[1]


def test_score_needs_no_model_and_prints_null_for_an_unscored_row(rl, project):
    (project / "done.csv").write_text("completion,answer\n#### 18,18\nIt is 3,4\n7,no number\n")
    status, out, err = rl("score", "config.yaml", "done.csv", "reward.functions=gsm8k", "model.path=null", "--json")
    assert (status, [json.loads(line)["reward"] for line in out.splitlines()]) == (0, [1, 0, None])
    assert "1 of 3 rows are unscored" in err
    status, _, err = rl("score", "config.yaml", "train.jsonl")
    assert status == 2
    assert "line 1: this row has no `completion`" in err


def test_a_step_without_any_reward_exits_with_1_and_only_the_rewards_traceback(rl, project):
    (project / "bad.py").write_text("def score(completion):\n    return 1 / 0\n")
    status, _, err = rl("train", "config.yaml", "reward.functions=bad.py:score")
    assert status == 1
    assert all(text in err for text in ("return 1 / 0", "ZeroDivisionError"))
    assert "rl_trainer" not in err
    assert rl("train", "config.yaml")[0] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.step=3", "trainer.steps"),
        ("trainer.steps=many", "trainer.steps"),
        ("model.path=null", "model.path"),
        ("model.path=./nowhere", "nowhere is not a folder"),
        ("data.train=[]", "data.train"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl"),
        ("data.val=broken.jsonl", "broken.jsonl, line 2"),
        ("data.train=empty.jsonl", "empty.jsonl"),
        ("reward.functions=[]", "reward.functions"),
        ("reward.functions=unimportable.py:score", "nonesuch"),
        ("reward.functions=needy.py:score", "`difficulty`"),
        ("rollout.samples_per_prompt=1", "rollout.samples_per_prompt"),
        ("rollout.backend=external", "rollout.urls is required"),
        ("trainer.mode=train_only", "trainer.replay is required"),
        ("actor.backend=megatron", "Install rl-engines[megatron]"),
        ("actor.devices=2", "Install rl-trainer[ray]"),
        ("trainer.output_dir=train.jsonl/run", "trainer.output_dir"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_before_torch_is_imported(project, override, message):
    (project / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (project / "empty.jsonl").write_text("\n")
    (project / "unimportable.py").write_text("import nonesuch\n")
    (project / "needy.py").write_text("def score(completion, difficulty):\n    return 1\n")
    absent = "torch=None, transformers=None, ray=None, megatron=None"
    program = f"import sys; sys.modules.update({absent}); import rl_trainer.__main__"
    command = [sys.executable, "-c", program, "train", "config.yaml", override]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (project / "run").exists()
