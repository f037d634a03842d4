"""Memory, open files and step time over a long run of a tiny model.

./run python benchmarks/soak.py [key=value ...]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

from rl_trainer.run.progress import Progress

sys.path.append(str(Path(__file__).parents[1] / "tests-support"))

if __name__ == "__main__":
    from projects import run_project, write_project

    process, rows, times = psutil.Process(), [], []

    def measure(progress, step, metrics):
        family = [process, *process.children(recursive=True)]
        times.append((sum(sum(member.cpu_times()[:2]) for member in family), metrics["time/step"]))
        memory, files = sum(member.memory_info().rss for member in family), sum(member.num_fds() for member in family)
        if step % 100 == 0:
            cpu = median(later[0] - earlier[0] for earlier, later in zip(times[-51:-1], times[-50:], strict=True))
            wall = median(seconds for _, seconds in times[-50:])
            rows.append(
                f"{step:5}{memory / 2**20:9.0f}{files:7}{process.num_threads():9}{wall * 1e3:9.0f}{cpu * 1e3:8.0f}"
            )

    Progress.stepped = measure
    # At this rate the policy hardly moves, so the steps stay alike.
    settings = ["trainer={steps: 500, save_every: 25, eval_every: 25}", "actor.optimizer.lr=1e-6", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        run_project(write_project(Path(folder)), *settings)
    print(" step      MiB  files  threads  wall ms  CPU ms", *rows, sep="\n")
