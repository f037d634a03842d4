"""A step of a windowed and of a hybrid model, against the plain path and against full attention of the same size.

The models are random, of SmolLM2-135M's size. The first step of each run warms up on short prompts and isn't counted.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from transformers import AutoConfig

from rl_config import ModelConfig
from rl_controller.models import load_info
from rl_trainer.commands.bench.timing import time_command
from rl_trainer.commands.bench.workloads import SHAPES, WORKLOADS, Shape, save_model

ON_GPU = torch.cuda.is_available()
TRAIN = [sys.executable, "-m", "rl_trainer", "train"]
# No setting chooses the plain path, so the run is told that the fast path can't take its model.
DECLINE = """
import runpy
from rl_controller.models.fast_path import kinds
kinds.unpackable = lambda *_, **__: "the benchmark declines it"
runpy.run_module("rl_trainer", run_name="__main__")
"""
TRAIN_PLAINLY = [sys.executable, "-c", DECLINE, "train"]


@dataclass(frozen=True)
class Variation(Shape):
    settings: dict = field(default_factory=dict)

    def config(self):
        llama = replace(SHAPES["135M"], **{name: getattr(self, name) for name in ("mlp", "layers")}).config()
        names = ["vocab_size", "tie_word_embeddings", "hidden_size", "intermediate_size", "num_hidden_layers"]
        names += ["num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"]
        names += ["bos_token_id", "eos_token_id", "pad_token_id"]
        return AutoConfig.for_model(self.family, **{name: getattr(llama, name) for name in names}, **self.settings)


def shapes(layers):
    full = replace(SHAPES["135M"], layers=layers)
    # As in the smaller Gemma 3 models, five layers in six have a window of 512.
    window = {"sliding_window": 512, "query_pre_attn_scalar": full.head_size}
    # As in Qwen3.5, three layers in four are gated delta nets with heads of 128. A narrower MLP makes up for them.
    delta = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    return {
        "full": full,
        "windowed": Variation(**asdict(full) | {"family": "gemma3_text"}, settings=window),
        "hybrid": Variation(
            **asdict(full) | {"family": "qwen3_5_text", "mlp": 1248}, settings=delta | {"rope_parameters": rope}
        ),
    }


def time_steps(command, overrides, shape, model, load, steps, folder):
    folder.mkdir()
    rows = replace(load, prompt_tokens=10).rows(shape, 1) + load.rows(shape, steps + 1)
    data, config = folder / "train.jsonl", folder / "config.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    # One more step than is timed, so that nothing is saved.
    config.write_text(json.dumps(load.settings(model, data, steps + 2)))
    metrics = folder / "run" / "metrics.jsonl"
    return time_command([*command, str(config), "rollout.backend=local", *overrides], metrics, steps + 1, ON_GPU)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=list(WORKLOADS), default="long")
    parser.add_argument("--steps", type=int, default=2, help="counted on the fast path; on the plain path, one")
    parser.add_argument("--layers", type=int, default=SHAPES["135M"].layers)
    parser.add_argument("--only", choices=["windowed", "hybrid"], help="the one model to compare with full attention")
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, for every run")
    args = parser.parse_args()
    load, fast, plain, parameters = WORKLOADS[args.workload], {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in shapes(args.layers).items():
            if args.only and name not in ("full", args.only):
                continue
            save_model(shape, model := Path(folder, name), torch.device("cpu"))
            parameters[name] = load_info(ModelConfig(path=str(model))).parameters
            run = args.overrides, shape, model, load
            fast[name] = time_steps(TRAIN, *run, args.steps, Path(folder, f"{name}-fast"))
            if name != "full":
                plain[name] = time_steps(TRAIN_PLAINLY, *run, 1, Path(folder, f"{name}-plain"))

    print(f"{'':10}{'M params':>9}{'response':>9}{'s/step':>8}{'x full':>8}{'plain s':>9}{'speed-up':>10}")
    for name, timing in fast.items():
        line = f"{name:10}{parameters[name] / 1e6:9.1f}{timing.mean('response/length'):9.1f}{timing.seconds:8.1f}"
        line += f"{timing.seconds / fast['full'].seconds:8.2f}"
        if name in plain:
            line += f"{plain[name].seconds:9.1f}{plain[name].seconds / timing.seconds:10.2f}"
        print(line)


if __name__ == "__main__":
    main()
