"""What a step costs with PPO, with LoRA, and at ten times the prompts or the response length, against plain GRPO."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_trainer.commands.bench.timing import time_training

VARIANTS = {
    "ppo": ({}, ["algorithm.name=ppo", "algorithm.kl_coef=0.01"]),
    "lora": ({}, ["model.lora.rank=16"]),
    "prompts": ({"prompts": 10}, []),
    "length": ({"new_tokens": 10}, []),
}


def endless_model(folder):
    """A copy whose stop token is one that it all but never samples, so that a response is as long as it may be."""
    model, tokenizer = (kind.from_pretrained(workloads.MODEL) for kind in (AutoModelForCausalLM, AutoTokenizer))
    rare = max(tokenizer.added_tokens_decoder)
    model.config.eos_token_id = model.generation_config.eos_token_id = rare
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(rare)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", choices=list(VARIANTS), help="default: all")
    parser.add_argument("--workload", choices=list(workloads.CHATS), default="long")
    parser.add_argument("--steps", type=int, default=2, choices=range(2, 31), metavar="2..30")
    args = parser.parse_args()
    load, results = workloads.CHATS[args.workload], {}
    with tempfile.TemporaryDirectory() as folder:
        model = endless_model(Path(folder, "model"))
        for name in ["grpo", *(args.variants or VARIANTS)]:
            factors, overrides = VARIANTS.get(name, ({}, []))
            own = replace(load, **{size: factor * getattr(load, size) for size, factor in factors.items()})
            config = workloads.write_chats(own, args.steps, Path(folder, name))
            results[name] = time_training(config, [f"model.path={model}", *overrides], args.steps, workloads.ON_GPU)

    print(f"{'':10}{'s/step':>9}{'times':>7}{'peak GiB':>10}{'times':>7}{'response tokens':>17}")
    for name, result in results.items():
        slower, larger = result.seconds / results["grpo"].seconds, result.peak_gib / results["grpo"].peak_gib
        length = result.mean("response/length")
        print(f"{name:10}{result.seconds:9.1f}{slower:7.2f}{result.peak_gib:10.2f}{larger:7.2f}{length:17.1f}")


if __name__ == "__main__":
    main()
