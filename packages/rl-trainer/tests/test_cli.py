import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rl_config import load_config, to_yaml
from rl_trainer.run.files import read_lines

QUICKSTART = Path(__file__).parents[3] / "examples" / "quickstart"


def test_train_ends_by_showing_answers_before_and_after(rl, project):
    status, out, err = rl("train", "config.yaml")
    assert status == 0
    assert [out.count(f"{word}: ") for word in ("prompt", "before", "after")] == [3, 3, 3]
    assert "val/reward: " in out
    assert all(text in err for text in ("step 2/2  reward ", " left"))
    last = read_lines(project / "run" / "samples" / "step-000002.jsonl")[0]
    assert f'"reward": {last["reward"]}' in (project / "run" / "report.html").read_text()


def test_a_report_that_cannot_be_written_costs_the_run_nothing(rl, project, caplog):
    (project / "run").mkdir()
    (project / "run" / "report.html").write_text("mine")
    assert rl("train", "config.yaml", "trainer.steps=1", "data.val=[]")[0] == 0
    assert "report was not written" in caplog.text
    assert (project / "run" / "report.html").read_text() == "mine"
    assert (project / "run" / "model" / "config.json").is_file()


def test_init_writes_the_quickstart_which_is_tested_to_learn(rl, project):
    assert rl("init", "new/task")[0] == 0
    task = project / "new" / "task"
    ours, theirs = (load_config(folder / "config.yaml", ["trainer.output_dir=run"]) for folder in (task, QUICKSTART))
    assert to_yaml(ours).replace(str(task), str(QUICKSTART)) == to_yaml(theirs)
    assert all(read_lines(task / name) == read_lines(QUICKSTART / name) for name in ("train.jsonl", "val.jsonl"))
    answer = '{"item": "figs", "quantity": 2}'
    texts = [answer, answer.replace(", ", ",\n"), answer.replace("2", "3"), "two figs"]
    scores = [runpy.run_path(folder / "reward.py")["score"] for folder in (task, QUICKSTART)]
    assert all(scores[0](text, answer) == scores[1](text, answer) for text in texts)


@pytest.mark.parametrize("folder", [".", "train.jsonl"])
def test_init_overwrites_nothing(rl, project, snapshot, folder):
    (project / "config.yaml").unlink()
    before = snapshot(project)
    assert (rl("init", folder)[0], snapshot(project)) == (2, before)


def test_eval_prints_the_metrics_of_step_0(rl, run):
    status, out, _ = rl("eval", "config.yaml", "--json", "data.train=[]")
    assert status == 0
    assert {"step": 0, **json.loads(out)}.items() > run()[0].items()


def test_eval_draws_several_samples_for_each_prompt_and_source(rl, project):
    rows = [{"prompt": "abc"[n], "data_source": source} for n, source in enumerate(("always", "half", "half"))]
    (project / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    code = "def score(completion, data_source):\n    return 5 if data_source == 'always' else 4 + len(completion) % 2\n"
    (project / "own.py").write_text(code)
    arguments = ["eval", "config.yaml", "reward.functions=own.py:score", "--samples", "12", "--pass-reward", "5"]
    status, _, err = rl(*arguments)
    assert (status, "trainer.eval_temperature" in err) == (2, True)
    metrics = json.loads(rl(*arguments, "trainer.eval_temperature=1", "--json")[1])
    assert metrics["val/half/pass@1"] == pytest.approx(metrics["val/half/reward"] - 4)
    assert metrics["val/half/pass@1"] < metrics["val/half/pass@2"] < metrics["val/pass@12"] == 1
    assert metrics["val/always/pass@1"] == 1
    assert "val/pass@12: 1  (95% interval 0.439 to 1)\n" in rl(*arguments, "trainer.eval_temperature=1")[1]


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
    (project / "done.csv").write_text("completion,answer\n7,no number\n")
    assert rl("score", "config.yaml", "done.csv", "reward.functions=gsm8k")[:2] == (1, "row 1: unscored\n")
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
        ("trainer.loggers=wandb", "Install rl-trainer[wandb]"),
        ("trainer.output_dir=train.jsonl/run", "trainer.output_dir"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_before_torch_is_imported(project, override, message):
    (project / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (project / "empty.jsonl").write_text("\n")
    (project / "unimportable.py").write_text("import nonesuch\n")
    (project / "needy.py").write_text("def score(completion, difficulty):\n    return 1\n")
    absent = "torch=None, transformers=None, ray=None, megatron=None, wandb=None"
    program = f"import sys; sys.modules.update({absent}); import rl_trainer.__main__"
    command = [sys.executable, "-c", program, "train", "config.yaml", override]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (project / "run").exists()


def test_help_init_report_and_each_commands_mistakes_import_nothing_heavy(project):
    (project / "run").mkdir()
    (project / "run" / "run.json").write_text("{}")
    fine = ["--help", "train --help", "init new", "report run"]
    wrong = ["export nowhere", "from-verl nonsense", "report nowhere", "score config.yaml val.jsonl trainer.step=1"]
    for command in ("train", "eval", "preview", "plan", "check"):
        wrong += [f"{command} config.yaml {override}" for override in ("trainer.step=1", "model.path=./nowhere")]
    program = f"""
import sys
from rl_trainer.commands.cli import main
statuses = []
for line in {fine + wrong}:
    sys.argv = ["rl", *line.split()]
    try:
        main()
    except SystemExit as stop:
        statuses.append(stop.code)
print(statuses, sorted({{"torch", "transformers", "numpy", "ray"}} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=project, text=True)
    assert output.splitlines()[-1] == f"{[0] * len(fine) + [2] * len(wrong)} []"
