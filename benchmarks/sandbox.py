"""What the sandbox adds to a program, against the same interpreter started bare, and what grading one costs.

./run python benchmarks/sandbox.py [--runs 100]

The kinds of run take turns, so that other load on the machine falls on all alike. Each figure is a median.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

from rl_config import RewardConfig, SandboxConfig
from rl_config.support.sandbox import open_sandbox
from rl_config.support.sandbox.mounts import interpreter
from rl_reward.graders.programs import CodeGrader

PROGRAM = "def add(a, b):\n    return a + b\n\nprint(add(1, 2))\n"
TESTS = [f"assert add({n}, 1) == {n + 1}" for n in range(10)]
TARGET_MS = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    sandbox, grader = open_sandbox(SandboxConfig()), CodeGrader(RewardConfig())
    kinds = {
        # With the sandbox's own flag, which spares the interpreter its search for packages.
        "bare": lambda: subprocess.check_output([interpreter(), "-S", "-c", PROGRAM], text=True) == "3\n",
        "in the sandbox": lambda: sandbox.run(PROGRAM).stdout == "3\n",
        f"graded by {len(TESTS)} statements": lambda: grader(f"```python\n{PROGRAM}```", TESTS),
    }
    times = {name: [] for name in kinds}
    for _ in range(runs):
        for name, run in kinds.items():
            began = time.perf_counter()
            assert run()
            times[name].append(1000 * (time.perf_counter() - began))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{runs} runs of each, as {'root' if os.getuid() == 0 else 'an ordinary user'}:")
    for name, median in medians.items():
        print(f"  {name:26}{median:6.1f} ms  {median - medians['bare']:+6.1f} ms")
    if (added := medians["in the sandbox"] - medians["bare"]) >= TARGET_MS:
        sys.exit(f"The sandbox adds {added:.0f} ms, and the target is under {TARGET_MS}.")


if __name__ == "__main__":
    main()
