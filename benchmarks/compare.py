"""Runs the workloads through `rl train` and through TRL, and prints step time, peak memory and their ratios.

The first step of each run is a warm-up and isn't counted. Memory is the sum of the peak resident sizes of all of a
run's processes, reward workers included. It is host memory, also where there is a GPU.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import workloads

HERE = Path(__file__).parent.resolve()


@dataclass(frozen=True)
class Result:
    seconds: float
    length: float
    gib: float


def ours(name, steps, folder):
    """Only the workload is set. Everything else is at its default. Also returns the estimate of `rl plan`."""
    load = workloads.WORKLOADS[name]
    (folder / "train.json").write_text(json.dumps(workloads.rows(load, steps * load.prompts)))
    config = {
        "model": {"path": workloads.MODEL},
        "data": {"train": "train.json", "shuffle": False},
        "reward": {"functions": f"{HERE / 'workloads.py'}:variety"},
        "rollout": {"samples_per_prompt": load.samples, "max_new_tokens": load.new_tokens},
        "trainer": {"steps": steps, "prompts_per_step": load.prompts, "output_dir": "run"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    rl = [sys.executable, "-m", "rl_trainer"]
    (usage,) = json.loads(subprocess.check_output([*rl, "plan", folder / "config.yaml", "--json"]))["memory"]
    return measure([*rl, "train", folder / "config.yaml"], folder / "run" / "metrics.jsonl"), usage["peak_gib"]


def trl(name, steps, folder, precision):
    uv, script, metrics = os.environ.get("UV", "uv"), HERE / "trl_side.py", folder / "trl.jsonl"
    # Installed first and then run directly, so that none of uv's memory is counted.
    subprocess.run([uv, "sync", "--quiet", "--script", script], check=True)
    python = subprocess.check_output([uv, "python", "find", "--script", script], text=True).strip()
    return measure([python, script, name, str(steps), precision, metrics], metrics)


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
    counted = [json.loads(line) for line in metrics.read_text().splitlines()][1:]
    means = (fmean(line[key] for line in counted) for key in ("time/step", "response/length"))
    return Result(*means, sum(peaks.values()) / 2**30)


def peak_bytes(process):
    """Linux keeps the peak itself. Elsewhere it is the largest size that was seen."""
    status = Path(f"/proc/{process.pid}/status")
    peak = status.exists() and re.search(r"VmHWM:\s+(\d+) kB", status.read_text())
    return int(peak[1]) * 1024 if peak else process.memory_info().rss


def matching_precision():
    """Where bfloat16 is only emulated, TRL's mixed precision is many times slower than its float32: no fair peer."""
    code = "from rl_controller.models import Device; print('mixed' if Device.select().native_bfloat16 else 'fp32')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(workloads.WORKLOADS), help="default: all")
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 31), metavar="2..30")
    parser.add_argument("--ours-only", action="store_true", help="leave TRL out, which takes minutes a workload")
    parser.add_argument("--trl-precision", choices=["mixed", "fp32"], help="default: the type that we compute in")
    args = parser.parse_args()
    precision = None if args.ours_only else args.trl_precision or matching_precision()

    lines = [f"{'workload':10}{'side':12}{'s/step':>9}{'peak GiB':>10}{'response tokens':>17}"]
    for name in args.workloads or workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            own, estimate = ours(name, args.steps, Path(folder))
            sides = {"rl-stack": own}
            if precision:
                sides[f"TRL {precision}"] = trl(name, args.steps, Path(folder), precision)
        lines += [f"{name:10}{side:12}{r.seconds:9.1f}{r.gib:10.2f}{r.length:17.1f}" for side, r in sides.items()]
        lines += [f"{name:10}rl plan estimated {estimate:.2f} GiB, {estimate / own.gib - 1:+.0%}"]
        if precision:
            _, peer = sides.values()
            lines += [f"{name:10}{peer.seconds / own.seconds:.2f}x as fast, in {own.gib / peer.gib:.0%} of the memory"]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
