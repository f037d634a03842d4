# /// script
# requires-python = ">=3.12,<3.13"
# dependencies = ["trl>=1.20", "torch==2.14.0", "transformers==5.25.1"]
#
# [tool.uv]
# exclude-newer = "2026-12-24T00:00:00Z"
# compile-bytecode = true
# ///
"""Runs one workload through TRL's GRPOTrainer, in an environment of its own. compare.py starts it."""

import argparse
import json
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
import trl
import workloads
from datasets import Dataset
from transformers import TrainerCallback

# On `short`, 2 was slower than 8. On `long`, 4 already takes half of a 24 GiB machine.
MICRO_BATCH = {"short": 8, "long": 4}


class Recorder(TrainerCallback):
    """Writes a line for each step, with the keys of our metrics.jsonl."""

    def __init__(self, path):
        self.path = path

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.began

    def on_log(self, *_, logs, **__):
        if "completions/mean_length" in logs:
            line = {"time/step": self.seconds, "response/length": logs["completions/mean_length"]}
            with self.path.open("a") as file:
                file.write(json.dumps(line) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("steps", type=int)
    parser.add_argument("precision", choices=["mixed", "fp32"])
    parser.add_argument("metrics", type=Path)
    args = parser.parse_args()
    load, micro_batch = workloads.WORKLOADS[args.workload], MICRO_BATCH[args.workload]
    print(f"TRL {trl.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=args.precision == "mixed",
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=load.prompts * load.samples // micro_batch,
            num_generations=load.samples,
            max_completion_length=load.new_tokens,
            shuffle_dataset=False,
            use_vllm=find_spec("vllm") is not None,
            vllm_mode="colocate",
            beta=0.0,
            learning_rate=1e-6,
            max_steps=args.steps,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list(workloads.rows(load, args.steps * load.prompts))
        trl.GRPOTrainer(workloads.MODEL, workloads.variety, config, rows, callbacks=[Recorder(args.metrics)]).train()


if __name__ == "__main__":
    main()
