"""The driver's own cost for a step on 1,024 ranks that only wait, and on a tenth: python benchmarks/thousand.py

It is examples/gsm8k/gpu.yaml with 64 samples for each rank. docs/performance.md says what the simulation leaves out.
"""

import argparse
import contextlib
import cProfile
import itertools
import json
import multiprocessing
import resource
import socket
import tempfile
import zlib
from pathlib import Path

import numpy as np
from simulated import Responses, cluster, run_workers
from transformers import AutoTokenizer
from workloads import MODEL, TRAIN

from rl_trainer import train
from rl_trainer.loop import reinforcement_learning

SAMPLES, PROMPTS_PER_RANK = 8, 8
SYSTEM = r"Solve the problem step by step. Put the final number in \boxed{}."
REWARD = "import zlib\n\ndef right(completion, answer):\n    return zlib.crc32(completion.encode()) % 2\n"
FORK = multiprocessing.get_context("fork")


class Measured(Exception):
    """Ends the run before its last step, which would write a model."""


def simulate(folder, model, rows, ranks, channel, *, steps, new_tokens, after_step):
    """Trains for `steps` steps. `after_step(executor, line)` is also called before the first, with an empty line."""
    (folder / "reward.py").write_text(REWARD)
    settings = {
        "model": {"path": str(model)},
        "data": {"system_prompt": SYSTEM},
        "reward": {"functions": f"{folder}/reward.py:right"},
        "rollout": {"backend": "local", "samples_per_prompt": SAMPLES, "max_new_tokens": new_tokens},
        "actor": {"devices": ranks},
        "cluster": {"device": "cpu"},
        "trainer": {"output_dir": f"{folder}/run", "steps": steps + 1, "prompts_per_step": ranks * PROMPTS_PER_RANK},
    }

    def loop(session):
        after_step(executor, {})
        reinforcement_learning(session)

    def callback(step, line):
        after_step(executor, line)
        if step == steps:
            raise Measured

    with cluster(channel) as executor, contextlib.suppress(Measured):
        train(settings, train_rows=rows, loop=loop, callbacks=callback)


def measure(ranks, options, results):
    """In a process of its own, so that the peak of memory is this size's."""
    problems = [json.loads(line) for line in TRAIN.read_text().splitlines()]
    numbered = zip(range(ranks * PROMPTS_PER_RANK), itertools.cycle(problems))
    rows = [{"prompt": f"{number}. {problem['question']}", "answer": problem["answer"]} for number, problem in numbered]
    solutions = "\n\n".join(problem["answer"] for problem in problems[:500])
    text = np.array(AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.encode(solutions).ids)
    ours, theirs = socket.socketpair()
    workers = FORK.Process(target=run_workers, args=(theirs, ranks, Responses(text, options.ms_per_token / 1000)))
    workers.start()
    theirs.close()
    marks, profile = [], cProfile.Profile()

    def after_step(executor, line):
        used = resource.getrusage(resource.RUSAGE_SELF)
        totals = np.array([used.ru_utime + used.ru_stime, used.ru_stime, executor.calls.total(), executor.bytes_sent])
        marks.append((totals, used.ru_maxrss / 2**20, line))
        if options.profile and line.get("step", 0) == options.steps - 1:
            profile.enable()
        elif line.get("step") == options.steps:
            profile.disable()

    with tempfile.TemporaryDirectory() as name:
        sizes = {"steps": options.steps, "new_tokens": options.new_tokens}
        simulate(Path(name), MODEL, rows, ranks, ours, **sizes, after_step=after_step)
        samples = zlib.crc32(Path(name, f"run/samples/step-{options.steps:06d}.jsonl").read_bytes())
    workers.join()
    if options.profile:
        profile.dump_stats(options.profile)
    totals, peak, line = marks[-1]
    seconds, in_kernel, calls, sent = (totals - marks[-2][0]).tolist()
    outcome = {name: value for name, value in sorted(line.items()) if not name.startswith("time/")}
    figures = {
        "ranks": ranks,
        "samples": len(rows) * SAMPLES,
        "tokens a response": round(line["response/length"]),
        "CPU seconds": round(seconds, 2),
        "of them in the kernel": round(in_kernel, 2),
        "GiB added": round(peak - marks[0][1], 3),
        "calls": int(calls),
        "GiB sent": round(sent / 2**30, 3),
        "checksum": f"{zlib.crc32(repr(outcome).encode(), samples):08x}",
    }
    print(json.dumps(figures), flush=True)
    results.put(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[102, 1024])
    parser.add_argument("--steps", type=int, default=2, help="the last is timed")
    parser.add_argument("--new-tokens", type=int, default=512, help="rollout.max_new_tokens")
    parser.add_argument("--ms-per-token", type=float, default=20, help="how long a replica waits")
    parser.add_argument("--profile", help="a file for cProfile's figures of the timed step")
    options, results = parser.parse_args(), FORK.SimpleQueue()
    for ranks in options.ranks:
        (process := FORK.Process(target=measure, args=(ranks, options, results))).start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
    first, *others = [results.get() for _ in options.ranks]
    for other in others:
        size, seconds, memory = (other[name] / first[name] for name in ("samples", "CPU seconds", "GiB added"))
        print(f"{size:.1f} times the samples take {seconds:.1f} times the time and {memory:.1f} times the memory.")
