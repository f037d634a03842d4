# /// script
# requires-python = ">=3.12,<3.13"
# dependencies = ["trl>=1.20", "torch==2.14.0", "transformers==5.25.1"]
#
# [tool.uv]
# exclude-newer = "2026-12-24T00:00:00Z"
# compile-bytecode = true
# ///
"""Runs the workload in one of our config files through TRL. compare.py and offline.py start it."""

import argparse
import json
import runpy
import tempfile
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder(TrainerCallback):
    """Writes a line for each step, with the keys of our metrics.jsonl."""

    def __init__(self, path):
        self.path = path

    def on_step_begin(self, *_, **__):
        self.began = now()

    def on_step_end(self, *_, **__):
        self.seconds = now() - self.began

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            line = {"time/step": self.seconds, "actor/loss": logs["loss"]}
            if "completions/mean_length" in logs:
                line["response/length"] = logs["completions/mean_length"]
            with self.path.open("a") as file:
                file.write(json.dumps(line) + "\n")


def grpo_trainer(ours, args, common, rows):
    prompts, samples = ours["trainer"]["prompts_per_step"], ours["rollout"]["samples_per_prompt"]
    config = trl.GRPOConfig(
        **common,
        gradient_accumulation_steps=prompts * samples // args.micro_batch,
        num_generations=samples,
        max_completion_length=ours["rollout"]["max_new_tokens"],
        shuffle_dataset=False,
        use_vllm=args.vllm,
        vllm_mode="colocate",
        beta=0.0,
    )
    file, _, name = ours["reward"]["functions"].rpartition(":")
    return trl.GRPOTrainer(ours["model"]["path"], runpy.run_path(file)[name], config, rows)


def offline_trainer(ours, args, common, rows):
    sft = ours["algorithm"]["name"] == "sft"
    config = (trl.SFTConfig if sft else trl.DPOConfig)(
        **common,
        gradient_accumulation_steps=ours["trainer"]["prompts_per_step"] // args.micro_batch,
        max_length=4096,
        train_sampling_strategy="sequential",
    )
    return (trl.SFTTrainer if sft else trl.DPOTrainer)(ours["model"]["path"], args=config, train_dataset=rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("metrics", type=Path)
    parser.add_argument("precision", choices=["mixed", "fp32"])
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--vllm", action="store_true")
    args = parser.parse_args()
    ours = json.loads(args.config.read_text())
    print(f"TRL {trl.__version__}", flush=True)
    rows = Dataset.from_list(list(map(json.loads, Path(ours["data"]["train"]).read_text().splitlines())))
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": args.precision == "mixed",
            "model_init_kwargs": {"dtype": "float32"},
            "gradient_checkpointing": False,
            "per_device_train_batch_size": args.micro_batch,
            "learning_rate": 1e-6,
            "max_steps": ours["trainer"]["steps"],
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer = (grpo_trainer if "rollout" in ours else offline_trainer)(ours, args, common, rows)
        trainer.add_callback(Recorder(args.metrics))
        trainer.train()


if __name__ == "__main__":
    main()
