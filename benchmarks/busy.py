"""A step on a quiet machine and beside one busy process: with our threads, with threads that spin, and with one.

    ./run python benchmarks/busy.py [--rounds 3]

Each run is a call of `train` in a process that imported torch first. The cases alternate, and medians are printed.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import workloads

from rl_config.support.host import usable_cpus
from rl_trainer.commands.bench.timing import time_command

TRAIN = "import sys, torch, rl_trainer.runtime.launch; {}; rl_trainer.train(sys.argv[1])"
SPINNING = "import contextlib; rl_trainer.runtime.launch.sharing_cores = contextlib.nullcontext"
THREADS = {"ours": (usable_cpus(), "pass"), "spinning": (usable_cpus(), SPINNING), "one": (1, "pass")}
CASES = ["quiet-ours", "quiet-spinning", "busy-ours", "busy-one", "busy-spinning", "quiet-one"]
LOAD = workloads.Chats(shots=0, new_tokens=32, prompts=2)


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def step_seconds(case, steps):
    load, _, threads = case.partition("-")
    count, change = THREADS[threads]
    os.environ["OMP_NUM_THREADS"] = str(count)
    with tempfile.TemporaryDirectory() as folder, busy_process() if load == "busy" else contextlib.nullcontext():
        config = workloads.write_chats(LOAD, steps, Path(folder))
        command = [sys.executable, "-c", TRAIN.format(change), str(config)]
        return time_command(command, Path(folder, "run", "metrics.jsonl"), steps, on_gpu=False).seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: the first four")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 31), metavar="2..30", help="1 is a warm-up")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    seconds = {case: [] for case in args.cases or CASES[:4]}
    for _ in range(args.rounds):
        for case, own in seconds.items():
            own.append(step_seconds(case, args.steps))
    for case, own in seconds.items():
        print(f"{case:16}{median(own):7.2f} s a step")


if __name__ == "__main__":
    main()
