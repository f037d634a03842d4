"""Runs the programs in examples/loops on a tiny model, changing nothing but their settings."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import tiny
from rl_trainer.run.files import read_lines

FOLDER = Path(__file__).parents[1] / "examples" / "loops"
NAMES = ["rejection_sampling", "online_dpo", "self_play"]
STEPS = 4

_KILLED_IN_STEP_4 = """
import os, runpy, signal, sys
sys.addaudithook(lambda event, what: event == "open" and "step-000004" in str(what[0]) and os.kill(os.getpid(), 9))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def command(example, project, name, *overrides):
    settings = [f"model.path={tiny.model_path()}", "model.dtype=float32", "cluster.device=cpu", "reward.workers=1"]
    # A smaller epsilon would turn the rounding of gradients near 0 into whole steps.
    settings += ["actor.optimizer={lr: 1e-2, eps: 1e-2}", "rollout={max_new_tokens: 10, samples_per_prompt: 4}"]
    settings += [f"trainer={{steps: {STEPS}, prompts_per_step: 3, save_every: 2, output_dir: {project / name}}}"]
    if example != "self_play":
        settings += [f"data={{train: {project}/train.jsonl, val: {project}/val.jsonl, system_prompt: null}}"]
        settings += [f"reward.functions={project}/reward.py:vowels"]
    return [str(FOLDER / f"{example}.py"), *settings, *overrides]


def losses(example, project, name, *overrides):
    """Runs the example to its end in the folder `name`, and returns each step's loss and gradient norm."""
    with mock.patch.object(sys, "argv", command(example, project, name, *overrides)):
        runpy.run_path(sys.argv[0], run_name="__main__")
    lines = [line for line in read_lines(project / name / "metrics.jsonl") if line["step"]]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert len({line["actor/loss"] for line in lines}) == STEPS
    return [line[key] for line in lines for key in ("actor/loss", "actor/grad_norm")]


def kill(example, project, name):
    """Leaves a run that was killed after step 3, whose last checkpoint is that of step 2."""
    program = [sys.executable, "-c", _KILLED_IN_STEP_4, *command(example, project, name)]
    ended = subprocess.run(program, capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert [path.name for path in (project / name / "checkpoints").iterdir()] == ["step-000002"]
