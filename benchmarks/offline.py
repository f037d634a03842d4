"""Runs SFT and DPO through `rl train` and through TRL, and prints step time, peak memory and their ratios.

Both sides train the same pretrained model in float32, on the same rows in the same order, made from GSM8K.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import workloads
from compare import QUIET, TRL_SIDE, trl_python

from rl_trainer.commands.bench.timing import time_command, time_training

ROWS_PER_STEP = {"sft": 8, "dpo": 4}


def rows(algorithm, count):
    """Questions with their worked solutions. In a pair, the next question's solution is the rejected one."""
    problems = workloads.rows(workloads.CHATS["short"], count + 1)
    for problem, following in itertools.pairwise(problems):
        right, wrong = ([{"role": "assistant", "content": each["answer"]}] for each in (problem, following))
        responses = {"completion": right} if algorithm == "sft" else {"chosen": right, "rejected": wrong}
        yield {"prompt": problem["prompt"], **responses}


def write_config(algorithm, steps, folder):
    """Returns the config file. It has one more step than is timed, so that nothing is saved."""
    folder.mkdir()
    data, size = folder / "train.jsonl", ROWS_PER_STEP[algorithm]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows(algorithm, (steps + 1) * size)))
    config = {
        "model": {"path": workloads.MODEL, "dtype": "float32"},
        "data": {"train": str(data), "shuffle": False},
        "algorithm": {"name": algorithm},
        "trainer": {"steps": steps + 1, "prompts_per_step": size, "output_dir": "run"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", choices=list(ROWS_PER_STEP), help="default: both")
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 31), metavar="2..30", help="1 is a warm-up")
    parser.add_argument("--trl-micro-batch", type=int, help="rows in one of TRL's passes; default: a whole step")
    args = parser.parse_args()
    os.environ.update(QUIET)
    with tempfile.TemporaryDirectory() as home:
        for name in args.algorithms or ROWS_PER_STEP:
            config = write_config(name, args.steps, Path(home, name))
            ours = time_training(config, [], args.steps, workloads.ON_GPU)
            metrics = config.with_name("trl.jsonl")
            micro_batch = args.trl_micro_batch or ROWS_PER_STEP[name]
            command = [trl_python(False), TRL_SIDE, config, metrics, "fp32", micro_batch]
            peer = time_command(list(map(str, command)), metrics, args.steps, workloads.ON_GPU)
            for side, timing in ("ours", ours), ("trl", peer):
                print(
                    f"{name}: {side:5}{timing.seconds:8.2f} s a step over {len(timing.steps)}, "
                    f"peak {timing.peak_gib:.2f} GiB, loss {timing.mean('actor/loss'):.3f}"
                )
            speed, memory = peer.seconds / ours.seconds, ours.peak_gib / peer.peak_gib
            print(f"{name}: {speed:.2f}x as fast as trl, in {memory:.0%} of its memory")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
