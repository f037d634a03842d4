"""Real processes that are killed, and started again."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

import tiny
from projects import write_project
from rl_trainer.run.files import read_lines


def result(run):
    lines = read_lines(run / "metrics.jsonl")
    weights = (run / "model" / "model.safetensors").read_bytes()
    return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines], weights


def test_a_run_killed_at_20_moments_ends_as_an_unbroken_one(python, tmp_path):
    moments = python(Path(__file__).with_name("killing.py"), write_project(tmp_path), 20).splitlines()
    assert len(list(filter(None, moments))) == 20
    assert 3 <= sum("checkpoints" in moment for moment in moments) <= 17
    assert result(tmp_path / "run") == result(tmp_path / "unbroken")


def test_a_kill_leaves_no_process_and_a_signal_saves_though_the_terminal_is_gone(tmp_path):
    (tmp_path / "train.csv").write_text("prompt\na\nb c\nd e f\n")
    (tmp_path / "reward.py").write_text("def score(completion):\n    return len(set(completion))\n")
    config = {
        "model": {"path": tiny.model_path()},
        "data": {"train": "train.csv", "val": "train.csv"},
        "reward": {"functions": "reward.py:score"},
        "rollout": {"max_new_tokens": 12},
        "actor": {"optimizer": {"lr": 1e-3}},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 30, "prompts_per_step": 2, "save_every": 7, "eval_every": 4},
    }
    (tmp_path / "task.yaml").write_text(json.dumps(config))
    command = ["-m", "rl_trainer", "train", "task.yaml"]

    with psutil.Popen([sys.executable, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 8/"))
        workers = process.children(recursive=True)
        process.kill()
    assert workers
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not (tmp_path / "runs" / "task" / "model").exists()

    # As Ctrl-C does to `rl train ... 2>&1 | tee log`, where it also ends the reader.
    with psutil.Popen([sys.executable, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 15/"))
        process.stderr.close()
        process.terminate()
    run = tmp_path / "runs" / "task"
    last = read_lines(run / "metrics.jsonl")[-1]["step"]
    assert 15 <= last < 30
    assert (run / "checkpoints" / f"step-{last:06d}").is_dir()
