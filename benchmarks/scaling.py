"""What a step costs with PPO, with LoRA, and at ten times the prompts or the response length, against plain GRPO."""

import argparse
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import runs
import workloads
from huggingface_hub import snapshot_download

VARIANTS = {
    "ppo": ({}, ["algorithm.name=ppo", "algorithm.kl_coef=0.01"]),
    "lora": ({}, ["model.lora.rank=16"]),
    "prompts": ({"prompts": 10}, []),
    "length": ({"new_tokens": 10}, []),
}


def endless_model(folder):
    """A copy whose stop token is one that it all but never samples, so that a response is as long as it may be."""
    source = workloads.MODEL
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    shutil.copytree(source, folder)
    rare = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][-1]
    changes = dict.fromkeys(["config.json", "generation_config.json"], ("eos_token_id", rare["id"]))
    changes |= dict.fromkeys(["tokenizer_config.json", "special_tokens_map.json"], ("eos_token", rare["content"]))
    for name, (key, value) in changes.items():
        if (file := folder / name).exists():
            file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", choices=list(VARIANTS), help="default: all")
    parser.add_argument("--workload", choices=list(workloads.WORKLOADS), default="long")
    parser.add_argument("--steps", type=int, default=2, choices=range(2, 31), metavar="2..30")
    args = parser.parse_args()
    load, results = workloads.WORKLOADS[args.workload], {}
    with tempfile.TemporaryDirectory() as folder:
        model = endless_model(Path(folder, "model"))
        for name in ["grpo", *(args.variants or VARIANTS)]:
            factors, overrides = VARIANTS.get(name, ({}, []))
            own = replace(load, **{size: factor * getattr(load, size) for size, factor in factors.items()})
            config = runs.write_config(own, args.steps, Path(folder, name))
            results[name] = runs.train(config, f"model.path={model}", *overrides)

    print(f"{'':10}{'s/step':>9}{'times':>7}{'peak GiB':>10}{'times':>7}{'response tokens':>17}")
    for name, result in results.items():
        slower, larger = result.seconds / results["grpo"].seconds, result.gib / results["grpo"].gib
        length = result.mean("response/length")
        print(f"{name:10}{result.seconds:9.1f}{slower:7.2f}{result.gib:10.2f}{larger:7.2f}{length:17.1f}")


if __name__ == "__main__":
    main()
