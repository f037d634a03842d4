"""Runs workloads, and sets their times against the floors."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rl_config import Config, ModelConfig, load_config
from rl_controller.models import Device, load_info
from rl_trainer.commands.bench.timing import Timing, time_training
from rl_trainer.commands.bench.workloads import FOR_CPUS, FOR_GPUS, SHAPES, WORKLOADS, Workload, save_model
from rl_trainer.planning.floors import Floors
from rl_trainer.planning.placement import place
from rl_trainer.planning.rates import Rates
from rl_trainer.run import display
from rl_trainer.run.files import json_line

STEPS = 4


def run_benchmark(shape: str | None, workloads: Sequence[str], overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A result for each workload. Without a shape or workloads, those that suit the device."""
    given = load_config(None, overrides)
    device = Device.select(given.cluster)
    on_gpu, dtype = device.kind == "cuda", device.compute_dtype(given.model.dtype)
    shape = shape or _largest_shape(device)
    workloads = workloads or (FOR_GPUS if on_gpu else ["smoke"] if shape == "tiny" else FOR_CPUS)
    rates = Rates.measure(device.place, dtype)
    machine = {
        "device": torch.cuda.get_device_name(device.place) if on_gpu else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "tflops": rates.operations / 1e12,
        "gb_per_second": rates.bytes / 1e9,
    }
    summary = "{device} in {dtype}: multiplies at {tflops:.3g} TFLOP/s, and copies at {gb_per_second:.0f} GB/s."
    display.say(summary.format_map(machine))
    with tempfile.TemporaryDirectory(prefix="rl-bench-") as home:
        save_model(SHAPES[shape], model := Path(home, "model"), device.place)
        torch.cuda.empty_cache()
        info = load_info(ModelConfig(path=str(model)))
        for name in workloads:
            with tempfile.TemporaryDirectory(dir=home) as folder:
                config, load = write_workload(Path(folder), model, shape, WORKLOADS[name], overrides)
                steps = config.trainer.steps
                # Further steps keep a sampler that runs ahead as busy as in a long run, and the last one from saving.
                longer = [*overrides, f"trainer.steps={_steps_started(config)}"]
                timing = time_training(Path(folder, "config.yaml"), longer, steps, on_gpu)
            load = replace(load, new_tokens=round(timing.mean("response/length")))
            figures = _figures(timing, Floors(info, load, dtype.itemsize), rates, config)
            yield {"shape": shape, "workload": name, **figures, **machine}


def write_workload(
    folder: Path, model: Path, shape: str, load: Workload, overrides: Sequence[str]
) -> tuple[Config, Workload]:
    """Writes `config.yaml` and `train.jsonl`. Returns the config and the workload as `overrides` leave them."""
    data, file = folder / "train.jsonl", folder / "config.yaml"
    file.write_text(json.dumps(load.settings(model, data, STEPS)))
    config = load_config(file, overrides)
    load = replace(load, prompts=config.trainer.prompts_per_step, samples=config.rollout.samples_per_prompt)
    data.write_text("".join(map(json_line, load.rows(SHAPES[shape], _steps_started(config)))))
    return config, load


def _steps_started(config: Config) -> int:
    return config.trainer.steps + config.algorithm.max_staleness + 1


def _largest_shape(device: Device) -> str:
    if device.kind == "cpu":
        return "135M"
    return "1.5B" if device.memory_bytes > 39 * 2**30 else "0.5B" if device.memory_bytes > 14 * 2**30 else "135M"


def _figures(timing: Timing, floors: Floors, rates: Rates, config: Config) -> dict[str, float]:
    placement, on_gpu = place(config), timing.gpu_gib is not None
    # CPU devices share one machine's cores, which the rates were measured with.
    sampling = floors.sampling_seconds(rates.times(len(placement.rollout) if on_gpu else 1))
    update = floors.update_seconds(rates.times(len(placement.actor) if on_gpu else 1))
    figures: dict[str, float] = {}
    for phase, floor in {"sample": sampling, "update": update, "step": sampling + update}.items():
        seconds = timing.mean(f"time/{phase}")
        figures |= {f"{phase}_seconds": seconds, f"{phase}_floor_seconds": floor, f"{phase}_ratio": seconds / floor}
    return figures | {
        "startup_seconds": timing.startup_seconds,
        "peak_memory_gib": timing.peak_gib,
        "response_tokens": timing.mean("response/length"),
        "counted_steps": len(timing.steps),
    }


def describe(result: dict[str, Any]) -> str:
    """A result on one line."""
    return (
        "{shape} {workload}: "
        "sampling {sample_seconds:.3g} s ({sample_ratio:.1f}x the floor of {sample_floor_seconds:.3g}), "
        "update {update_seconds:.3g} s ({update_ratio:.1f}x the floor of {update_floor_seconds:.3g}, "
        "{share:.0%} of the multiply rate), step {step_seconds:.3g} s, "
        "start-up {startup_seconds:.0f} s, peak {peak_memory_gib:.1f} GiB"
    ).format(share=1 / result["update_ratio"], **result)
