"""Runs the workloads through `rl train` and through TRL, and prints step time, peak memory and their ratios.

It also prints how near sampling and training come to this machine's rate for large matrix products.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import runs
import workloads

from rl_config import ModelConfig


def trl(name, steps, folder, precision):
    uv, script, metrics = os.environ.get("UV", "uv"), runs.HERE / "trl_side.py", folder / "trl.jsonl"
    # Installed first and then run directly, so that none of uv's memory is counted.
    subprocess.run([uv, "sync", "--quiet", "--script", script], check=True)
    python = subprocess.check_output([uv, "python", "find", "--script", script], text=True).strip()
    if workloads.ON_GPU and find_spec("vllm"):
        subprocess.run([uv, "pip", "install", "--quiet", "--python", python, f"vllm=={version('vllm')}"], check=True)
    return runs.measure([python, script, name, str(steps), precision, metrics], metrics)


def machine():
    """Whether we compute in bfloat16 here, and the best rate that a large product reaches in that type."""
    import torch

    from rl_controller.models import Device

    device = Device.select()
    size, seconds = 8192 if workloads.ON_GPU else 2048, []
    square = torch.randn(size, size, device=device.place, dtype=device.compute_dtype("auto"))
    for _ in range(50):
        began = time.perf_counter()
        (square @ square.T)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return device.native_bfloat16, 2 * size**3 / min(seconds)


def forward_operations(load, steps, response_tokens):
    """In the linear layers, for a counted step in which each prompt is computed once. Attention isn't counted."""
    from rl_controller.models import load_info, load_tokenizer

    info, tokenizer = (load_part(ModelConfig(path=workloads.MODEL)) for load_part in (load_info, load_tokenizer))
    chats = [row["prompt"] for row in workloads.rows(load, steps * load.prompts)[load.prompts :]]
    prompts = sum(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])) / (steps - 1)
    responses = load.prompts * load.samples * response_tokens
    layers, head = info.layers * info.layer_parameters, info.vocab_size * info.hidden_size
    return 2 * (layers * (prompts + responses) + head * responses)


def apart(function, *arguments):
    """In another process, so that this one holds no device."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def compare(name, steps, precision, folder):
    load = workloads.WORKLOADS[name]
    config, (_, rate) = runs.write_config(load, steps, folder), apart(machine)
    sides = {"rl-stack": (own := runs.train(config))}
    if precision:
        sides[f"TRL {precision}"] = peer = trl(name, steps, folder, precision)
    for side, result in sides.items():
        yield f"{side:12}{result.seconds:9.1f}{result.gib:10.2f}{result.mean('response/length'):17.1f}"
    if precision:
        yield f"{peer.seconds / own.seconds:.2f}x as fast, in {own.gib / peer.gib:.0%} of the memory"
    at_full_rate = apart(forward_operations, load, steps, own.mean("response/length")) / rate
    for phase, key, passes in [("sampling", "time/sample", 1), ("training", "time/update", 3)]:
        yield f"{phase}: {own.mean(key):.1f} s, {passes * at_full_rate / own.mean(key):.0%} of {rate / 1e9:.0f} GFLOP/s"
    (usage,) = json.loads(subprocess.check_output([*runs.RL, "plan", config, "--json"]))["memory"]
    if not workloads.ON_GPU:
        yield f"rl plan estimated {usage['peak_gib']:.2f} GiB, {usage['peak_gib'] / own.gib - 1:+.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(workloads.WORKLOADS), help="default: all")
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 31), metavar="2..30")
    parser.add_argument("--ours-only", action="store_true", help="leave TRL out, which takes minutes a workload")
    parser.add_argument("--trl-precision", choices=["mixed", "fp32"], help="default: the type that we compute in")
    args = parser.parse_args()
    # Where bfloat16 is only emulated, TRL's mixed precision is many times slower than its float32: no fair peer.
    precision = None if args.ours_only else args.trl_precision or ("mixed" if apart(machine)[0] else "fp32")

    lines = [f"{'workload':10}{'side':12}{'s/step':>9}{'peak GiB':>10}{'response tokens':>17}"]
    for name in args.workloads or workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            lines += [f"{name:10}{line}" for line in compare(name, args.steps, precision, Path(folder))]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
