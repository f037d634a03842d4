"""Runs an example for one GPU on a random model of its size, and compares the peak memory with `rl plan`'s.

    python tests-backends/gpu/one_gpu.py 16gb|80gb

It exits with 1 unless the two are within 10%. A larger GPU is held to the example's memory. 80gb needs 110 GiB of host
memory. With RL_DRY_RUN set it runs a tiny model on the CPU, where it compares nothing.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from rl_config import load_config
from rl_trainer.commands.bench.timing import time_training
from rl_trainer.commands.bench.workloads import REWARD_FILE, SHAPES, Workload, save_model
from rl_trainer.planning.summary import summarize
from rl_trainer.run.files import json_line

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "gpu"
# Fewer than the examples have, to save time. They still fill the largest pass, and the plan is made for as many.
PROMPTS = {"16gb": 2, "80gb": 4}
# The second step is the first that samples beside the optimizer's state.
STEPS = 2
TOLERANCE = 0.1
CONTEXT_GIB = 0.75


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", choices=PROMPTS)
    name, dry = parser.parse_args().example, bool(os.environ.get("RL_DRY_RUN"))
    shape = SHAPES["tiny" if dry else "8B"]
    with tempfile.TemporaryDirectory(prefix="rl-one-gpu-") as home:
        file, model, data = (Path(home, part) for part in ("config.yaml", "model", "train.jsonl"))
        file.write_text((EXAMPLES / f"one-gpu-{name}.yaml").read_text())
        overrides = [
            f"model.path={model}",
            f"data={{train: {data}, val: [], system_prompt: null}}",
            f"reward.functions={REWARD_FILE}:variety",
            f"trainer={{steps: {STEPS + 1}, prompts_per_step: {PROMPTS[name]}, output_dir: {home}/run}}",
            *(["cluster.device=cpu", "rollout.max_new_tokens=4", "data.max_prompt_tokens=24"] if dry else []),
        ]
        total_gib = 0 if dry else torch.cuda.get_device_properties(0).total_memory / 2**30
        save_model(shape, model, torch.device("cuda" if total_gib > 20 else "cpu"))
        config = load_config(file, overrides)
        # A workload's prompts are up to a fifth longer than their mean.
        workload = Workload(PROMPTS[name], 0, config.data.max_prompt_tokens * 5 // 6 - 1, 0)
        data.write_text("".join(map(json_line, workload.rows(shape, STEPS + 1))))
        planned = summarize(config)["memory"][0]["peak_gib"]
        if not dry:
            torch.cuda.empty_cache()
            share = min((config.cluster.device_memory_gib - CONTEXT_GIB) / total_gib, 1)
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share:.3f}"
        timing = time_training(file, overrides, STEPS, on_gpu=not dry)
    error = planned / timing.peak_gib - 1
    print(
        f"{name}: planned {planned:.1f} GiB, measured {timing.peak_gib:.1f} ({error:+.0%}), "
        f"host {timing.host_gib:.0f} GiB, step {timing.seconds:.0f} s"
    )
    if not dry and abs(error) > TOLERANCE:
        sys.exit(f"The plan has {planned:.1f} GiB, and the run took {timing.peak_gib:.1f}.")


if __name__ == "__main__":
    main()
