"""Runs workloads through `rl train` and through TRL, and prints step time, peak memory and their ratios.

`short` and `long` run on a pretrained model. The others are those of `rl bench`, on a random model of `--shape`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
import workloads

from rl_config import ConfigError, load_config
from rl_controller.models import Device, load_info, load_tokenizer
from rl_trainer import TrainingError
from rl_trainer.commands.bench.timing import Timing, time_command, time_training
from rl_trainer.commands.bench.workloads import FOR_CPUS, FOR_GPUS, SHAPES, WORKLOADS, Workload, save_model
from rl_trainer.planning.floors import Floors
from rl_trainer.planning.rates import Rates

SIDES = ["ours", "trl", "trl-vllm"]
TRL_SIDE = Path(__file__).with_name("trl_side.py").resolve()
# TRL's sequences in a pass. On `short`, 2 was slower than 8. On `long`, 4 already takes half of a 24 GiB machine.
# Those for GPUs are estimates of what fits 80 GB at 1.5B.
MICRO_BATCH = {"smoke": 4, "short": 8, "long": 4, "gsm8k": 16, "context": 4, "reasoning": 4}
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
QUIET |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def trl_python(with_vllm):
    """This one if it has TRL. Else TRL gets an environment of its own, which is run without uv and uv's memory."""
    if find_spec("trl"):
        return sys.executable
    uv = os.environ.get("UV", "uv")
    subprocess.run([uv, "sync", "--quiet", "--script", TRL_SIDE], check=True)
    python = subprocess.check_output([uv, "python", "find", "--script", TRL_SIDE], text=True).strip()
    if with_vllm:
        subprocess.run([uv, "pip", "install", "--quiet", "--python", python, f"vllm=={version('vllm')}"], check=True)
    return python


def write_config(name, args, device, home):
    folder = home / name
    if name in workloads.CHATS:
        return workloads.write_chats(workloads.CHATS[name], args.steps, folder)
    if not (model := home / "model").exists():
        save_model(SHAPES[args.shape], model, device.place)
        torch.cuda.empty_cache()
    folder.mkdir()
    load, data, config = WORKLOADS[name], folder / "train.jsonl", folder / "config.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in load.rows(SHAPES[args.shape], args.steps + 1)))
    config.write_text(json.dumps(load.settings(model, data, args.steps + 1)))
    return config


def time_side(side, name, config, args):
    if side == "ours":
        return time_training(config, args.set, args.steps, workloads.ON_GPU)
    with_vllm, metrics = side == "trl-vllm", config.with_name(f"{side}.jsonl")
    command = [trl_python(with_vllm), TRL_SIDE, config, metrics, args.trl_precision]
    command += [args.trl_micro_batch or MICRO_BATCH[name], *(["--vllm"] if with_vllm else [])]
    return time_command(list(map(str, command)), metrics, args.steps, workloads.ON_GPU)


def against_floors(timing, file, device, rates):
    config = load_config(file)
    size, tokenizer = config.trainer.prompts_per_step, load_tokenizer(config.model)
    rows = Path(config.data.train[0]).read_text().splitlines()[size : size * (1 + len(timing.steps))]
    prompts = [json.loads(row)["prompt"] for row in rows]
    if isinstance(prompts[0], str):
        ids = tokenizer(prompts)["input_ids"]
    else:
        ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    lengths = round(fmean(map(len, ids))), round(timing.mean("response/length"))
    load = Workload(size, config.rollout.samples_per_prompt, *lengths)
    floors = Floors(load_info(config.model), load, device.compute_dtype("auto").itemsize)
    sampling, update = timing.mean("time/sample"), timing.mean("time/update")
    yield f"the machine: {rates.operations / 1e12:.3g} TFLOP/s and {rates.bytes / 1e9:.0f} GB/s"
    yield f"sampling: {sampling:.2f} s, {sampling / floors.sampling_seconds(rates):.1f}x the floor"
    yield f"update: {update:.2f} s, {floors.update_seconds(rates) / update:.0%} of the multiply rate"
    plan = subprocess.check_output([sys.executable, "-m", "rl_trainer", "plan", file, "--json"])
    estimate = json.loads(plan)["memory"][0]["peak_gib"]
    yield f"rl plan estimated {estimate:.2f} GiB, {estimate / timing.peak_gib - 1:+.0%}"


def table(timings):
    for side, own in timings.items():
        yield (
            f"{side:9}{own.seconds:8.2f} s a step over {len(own.steps)}, peak {own.peak_gib:.2f} GiB, "
            f"start-up {own.startup_seconds:.0f} s, {own.mean('response/length'):.1f} response tokens"
        )
    for side, peer in timings.items():
        if side != "ours" and (ours := timings.get("ours")):
            speed, memory = peer.seconds / ours.seconds, ours.peak_gib / peer.peak_gib
            yield f"{speed:.2f}x as fast as {side}, in {memory:.0%} of its memory"


def arguments(device):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS), help="default: those for this device")
    parser.add_argument("--side", action="append", choices=SIDES, help="may be repeated; default: all that can run")
    parser.add_argument("--results", type=Path, help="a file that keeps each side's figures for later comparisons")
    parser.add_argument("--shape", choices=list(SHAPES), default="1.5B" if workloads.ON_GPU else "tiny")
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 31), metavar="2..30", help="1 is a warm-up")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of our side")
    parser.add_argument("--trl-micro-batch", type=int, help="sequences in one of TRL's passes")
    # Where bfloat16 is only emulated, TRL's mixed precision is many times slower than its float32: no fair peer.
    precision = "mixed" if device.native_bfloat16 else "fp32"
    parser.add_argument("--trl-precision", choices=["mixed", "fp32"], default=precision)
    args = parser.parse_args()
    has_vllm = workloads.ON_GPU and find_spec("vllm")
    if "trl-vllm" in (args.side or []) and not has_vllm:
        parser.error("trl-vllm needs a GPU, and vLLM installed here.")
    args.side = args.side or (SIDES if has_vllm else SIDES[:2])
    args.workloads = args.workloads or (FOR_GPUS if workloads.ON_GPU else FOR_CPUS)
    return args


def main():
    os.environ.update(QUIET)
    device = Device.select()
    args, failed = arguments(device), False
    kept = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    with tempfile.TemporaryDirectory() as home:
        for name in args.workloads:
            label = name if name in workloads.CHATS else f"{args.shape} {name}"
            config, own, lines = write_config(name, args, device, Path(home)), kept.setdefault(label, {}), []
            for side in dict.fromkeys(args.side):
                own.pop(side, None)
                try:
                    own[side] = asdict(time_side(side, name, config, args))
                except (ConfigError, TrainingError) as error:
                    failed = True
                    lines.append(f"{side} failed. {error}")
                if args.results:
                    args.results.write_text(json.dumps(kept))
            timings = {side: Timing(**own[side]) for side in SIDES if side in own}
            lines += table(timings)
            if "ours" in args.side and "ours" in timings and not args.set:
                rates = Rates.measure(device.place, device.compute_dtype("auto"))
                torch.cuda.empty_cache()
                lines += against_floors(timings["ours"], config, device, rates)
            print(*(f"{label}: {line}" for line in lines), sep="\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
