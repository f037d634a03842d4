"""Runs a workload in a process of its own, and reads off its step time and peak memory.

The first step is a warm-up and isn't counted. Memory is the sum of the peak resident sizes of all of a run's
processes, reward workers included. It is host memory, also where there is a GPU.
"""

import contextlib
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import workloads

HERE = Path(__file__).parent.resolve()
RL = [sys.executable, "-m", "rl_trainer"]


@dataclass(frozen=True)
class Result:
    steps: list[dict]
    gib: float

    def mean(self, key):
        return fmean(step[key] for step in self.steps)

    @property
    def seconds(self):
        return self.mean("time/step")


def write_config(load, steps, folder):
    """Only the workload is set. Everything else is at its default, which on a GPU is vLLM if that is installed."""
    folder.mkdir(exist_ok=True)
    (folder / "train.json").write_text(json.dumps(workloads.rows(load, steps * load.prompts)))
    config = {
        "model": {"path": workloads.MODEL},
        "data": {"train": "train.json", "shuffle": False},
        "reward": {"functions": f"{HERE / 'workloads.py'}:variety"},
        "rollout": {"samples_per_prompt": load.samples, "max_new_tokens": load.new_tokens},
        "trainer": {"steps": steps, "prompts_per_step": load.prompts, "output_dir": "run"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def train(config, *overrides):
    return measure([*RL, "train", config, *overrides], config.parent / "run" / "metrics.jsonl")


def measure(command, metrics):
    peaks = {}
    with psutil.Popen(command, stdout=sys.stderr, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for member in [process, *process.children(recursive=True)]:
                    peaks[member.pid] = max(peaks.get(member.pid, 0), peak_bytes(member))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{command[1]} {command[2]} exited with {process.returncode}.")
    return Result([json.loads(line) for line in metrics.read_text().splitlines()][1:], sum(peaks.values()) / 2**30)


def peak_bytes(process):
    """Linux keeps the peak itself. Elsewhere it is the largest size that was seen."""
    status = Path(f"/proc/{process.pid}/status")
    peak = status.exists() and re.search(r"VmHWM:\s+(\d+) kB", status.read_text())
    return int(peak[1]) * 1024 if peak else process.memory_info().rss
