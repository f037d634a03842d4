import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_config import ConfigError, ModelConfig
from rl_controller.models import ModelInfo, load_tokenizer
from rl_trainer import TrainingError
from rl_trainer.commands.bench.results import describe
from rl_trainer.commands.bench.timing import time_command
from rl_trainer.commands.bench.workloads import SHAPES, WORKLOADS, save_model
from rl_trainer.planning.floors import Floors
from rl_trainer.planning.rates import Rates

H100 = Rates(800e12, 3.0e12)


@pytest.mark.parametrize(
    ("shape", "workload", "wanted"),
    [
        ("1.5B", "gsm8k", (2.7, 0.7, 1.6)),
        ("1.5B", "context", (1.4, 0.4, 0.6)),
        ("1.5B", "reasoning", (2.3, 4.7, 3.2)),
        ("8B", "gsm8k", (13.2, 3.5, 7.8)),
    ],
)
def test_the_floors_of_an_h100(shape, workload, wanted):
    with torch.device("meta"):
        info = ModelInfo.of(AutoModelForCausalLM.from_config(SHAPES[shape].config()))
    floors = Floors(info, WORKLOADS[workload], value_bytes=2)
    found = 1000 * floors.token_seconds(H100), floors.sampling_seconds(H100), floors.update_seconds(H100)
    assert found == pytest.approx(wanted, abs=0.06)


def test_each_steps_prompts_have_new_lengths_and_the_workloads_mean(tmp_path):
    save_model(SHAPES["tiny"], tmp_path, torch.device("cpu"))
    tokenizer, load = load_tokenizer(ModelConfig(path=str(tmp_path))), WORKLOADS["context"]
    ids = tokenizer([row["prompt"] for row in load.rows(SHAPES["tiny"], steps=2)]).input_ids
    first, second = list(map(len, ids[:8])), list(map(len, ids[8:]))
    assert sum(first) == sum(second) == 8 * 2100
    assert sorted(first) != sorted(second)
    assert len(set(ids[0])) > 1000


def test_rl_bench_times_a_real_run_and_takes_its_settings(rl):
    status, output, _ = rl("bench", "--shape=tiny", "--workload=smoke", "--json", "rollout.max_new_tokens=3")
    (result,) = map(json.loads, output.splitlines())
    assert (status, result["workload"], result["counted_steps"], result["response_tokens"]) == (0, "smoke", 3, 3)
    assert result["step_seconds"] == pytest.approx(result["sample_seconds"] + result["update_seconds"])
    assert result["update_ratio"] == pytest.approx(result["update_seconds"] / result["update_floor_seconds"])
    assert min(result["startup_seconds"], result["peak_memory_gib"], result["tflops"], result["gb_per_second"]) > 0
    assert describe(result).startswith("tiny smoke: sampling ")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--shape=2B", "--shape=2B is unknown. Choose from: tiny, "),
        ("--workload=math", "--workload=math is unknown. Choose from: smoke, "),
        ("model.path=gpt2", "takes no model.path"),
        ("trainer.output_dir=mine", "takes no trainer.output_dir"),
        ("trainer.steps=1", "at least 2"),
        ("trainer.step=3", "trainer.steps"),
    ],
)
def test_a_mistake_is_named(rl, argument, message):
    status, output, errors = rl("bench", argument)
    assert (status, output) == (2, "")
    assert message in errors


def test_a_timed_run_is_ended_after_its_steps_and_the_first_is_left_out(tmp_path):
    lines = "".join(json.dumps({"time/step": seconds}) + "\n" for seconds in (9, 1, 3, 100))
    program = f"import sys, time; print({lines!r}, end='', file=open(sys.argv[1], 'w'), flush=True); time.sleep(3600)"
    metrics = tmp_path / "metrics.jsonl"
    assert time_command([sys.executable, "-c", program, str(metrics)], metrics, 3, on_gpu=False).seconds == 2


@pytest.mark.parametrize(("status", "error"), [(1, TrainingError), (2, ConfigError)])
def test_a_timed_run_that_fails_gives_no_figures(tmp_path, status, error):
    with pytest.raises(error, match=f"status {status} after 0 of 2 steps"):
        time_command([sys.executable, "-c", f"exit({status})"], tmp_path / "metrics.jsonl", 2, on_gpu=False)
