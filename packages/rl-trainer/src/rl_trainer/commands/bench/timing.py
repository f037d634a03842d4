"""Runs a trainer in a process of its own, and reads off its step times, its start-up and its peak memory."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from rl_config import ConfigError
from rl_trainer.errors import TrainingError
from rl_trainer.run.files import read_lines

_POLL_SECONDS = 0.25
_ENDING_SECONDS = 3


@dataclass(frozen=True)
class Timing:
    steps: list[dict[str, Any]]
    """The metrics of each step but the first, which warms up."""
    startup_seconds: float
    """From the start of the process to the end of its first step, less a later step's time. Compilation is in it."""
    host_gib: float
    """The sum of the peak resident sizes of its processes."""
    gpu_gib: float | None
    """The most by which the use of the first GPU's memory rose, whichever process took it."""

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    @property
    def seconds(self) -> float:
        return self.mean("time/step")

    @property
    def peak_gib(self) -> float:
        """The peak memory of the device that trains."""
        return self.host_gib if self.gpu_gib is None else self.gpu_gib


def time_training(config: Path, overrides: Sequence[str], steps: int, on_gpu: bool) -> Timing:
    """Times `rl train`, whose run folder must be `run` beside `config`."""
    command = [sys.executable, "-m", "rl_trainer", "train", str(config), *overrides]
    return time_command(command, config.with_name("run") / "metrics.jsonl", steps, on_gpu)


def time_command(command: Sequence[str], metrics: Path, steps: int, on_gpu: bool) -> Timing:
    """Ends the command once it has written `steps` lines to `metrics`, since saving a large model takes minutes."""
    idle = busiest = _gpu_bytes() if on_gpu else 0
    peaks: dict[psutil.Process, int] = {}
    began, first_step = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2) as process:
        try:
            while True:
                status = process.poll()
                lines = [line for line in read_lines(metrics) if "time/step" in line]
                if lines and not first_step:
                    first_step = time.perf_counter() - began
                if status is None:
                    _note_peaks(process.pid, peaks)
                    busiest = max(busiest, _gpu_bytes()) if on_gpu else 0
                if status is not None or len(lines) >= steps:
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            process.kill()
            process.wait()
            # Workers end with their driver, and Ray removes its files first.
            for member in psutil.wait_procs(list(peaks), _ENDING_SECONDS)[1]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
    if len(lines) < steps:
        failure = ConfigError if status == 2 else TrainingError
        raise failure(f"The timed run ended with status {status} after {len(lines)} of {steps} steps. See above why.")
    counted = lines[1:steps]
    startup = first_step - min(fmean(line["time/step"] for line in counted), lines[0]["time/step"])
    return Timing(counted, startup, sum(peaks.values()) / 2**30, (busiest - idle) / 2**30 if on_gpu else None)


def _note_peaks(pid: int, peaks: dict[psutil.Process, int]) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                peaks[member] = max(peaks.get(member, 0), _peak_bytes(member))
    # A helper that has ended, such as a compiler, is no part of what the steps need.
    for member in [member for member in peaks if not member.is_running()]:
        del peaks[member]


def _peak_bytes(process: psutil.Process) -> int:
    """Linux keeps the peak itself. Elsewhere it is the largest size that was seen."""
    status = Path(f"/proc/{process.pid}/status")
    peak = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else int(process.memory_info().rss)


def _gpu_bytes() -> int:
    import torch

    free, total = torch.cuda.mem_get_info()
    return total - free
