"""Steps with a reward that mostly waits, at staleness 0 and 2, in one run.

./run python benchmarks/staleness.py [--wait SECONDS] [--steps N]
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from statistics import fmean

from rl_config import load_config
from rl_trainer import train

QUICKSTART = Path(__file__).parents[1] / "examples" / "quickstart" / "config.yaml"


def step_times(staleness, wait, steps):
    async def slow_judge(completion):
        await asyncio.sleep(wait)
        return len(set(completion))

    sizes = ["trainer.prompts_per_step=1", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=8", "data.val=[]"]
    with tempfile.TemporaryDirectory() as folder:
        own = [f"algorithm.max_staleness={staleness}", f"trainer.steps={steps}", f"trainer.output_dir={folder}/run"]
        config = load_config(QUICKSTART, [*sizes, *own, "reward.functions=[]", f"reward.timeout_seconds={2 * wait}"])
        return [line["time/step"] for line in train(config, rewards=slow_judge)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait", type=float, default=12)
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    # Every step counts, the first too, in which nothing has run ahead yet.
    waiting, ahead = (fmean(step_times(staleness, arguments.wait, arguments.steps)) for staleness in (0, 2))
    print(f"staleness 0: {waiting:.2f} s a step, {arguments.wait / waiting:.0%} of it waiting for the reward")
    print(f"staleness 2: {ahead:.2f} s a step, {waiting / ahead:.2f} times as fast")
