"""The examples, run as a user runs them, on the real SmolLM2-135M-Instruct."""

import ast
import importlib
import io
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_config import LocalSamplerOptions, RewardConfig, load_config, parse_options, paths_of, sampler_of
from rl_reward.graders.programs import CodeGrader
from rl_trainer.run.files import read_lines

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("file", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda file: f"{file.parent.name}/{file.name}")
def test_each_config_loads_and_its_files_exist(file):
    config = load_config(file)
    assert config.model.path
    paths = [Path(name) for entry in config.data.train + config.data.val for name in paths_of(entry)]
    assert all(path.is_file() for path in paths if path.is_absolute())


@pytest.mark.parametrize("has_vllm", [False, True])
def test_each_config_loads_as_on_cuda_with_options_that_its_sampler_takes(has_vllm, monkeypatch):
    monkeypatch.setattr("rl_config.serving.find_spec", lambda name: has_vllm or name == "ray")
    samplers = {}
    for file in sorted(EXAMPLES.rglob("*.yaml")):
        config = load_config(file, ["cluster.device=cuda"])
        samplers[file.stem] = sampler_of(config).backend
        # vLLM's own arguments would fail wherever `auto` means the other sampler.
        parse_options(LocalSamplerOptions, config.rollout.options, "rollout.options")
    assert {samplers[name] for name in ("gpu", "dense-8b", "moe-30b")} == {"vllm" if has_vllm else "local"}
    assert {samplers[name] for name in ("one-gpu-16gb", "one-gpu-80gb")} == {"local"}


@pytest.mark.parametrize(("name", "billions", "devices"), [("dense-8b", 8.2, 8), ("moe-30b", 30.5, 24)])
def test_the_gpu_configs_fit_their_clusters(rl, name, billions, devices):
    status, output, errors = rl("plan", str(EXAMPLES / "gpu" / f"{name}.yaml"), "--json")
    assert status == 0, errors
    plan = json.loads(output)
    assert (round(plan["parameters"] / 1e9, 1), plan["total_devices"], plan["fits"]) == (billions, devices, True)


def test_the_quickstarts_data_is_its_generators_and_validation_items_are_unseen():
    rows, items = runpy.run_path(EXAMPLES / "quickstart" / "make_data.py")["rows"], {}
    for split in ("train", "val"):
        committed = read_lines(EXAMPLES / "quickstart" / f"{split}.jsonl")
        assert committed == list(rows(split, len(committed)))
        items[split] = {json.loads(row["answer"])["item"] for row in committed}
    assert not items["train"] & items["val"]


@pytest.mark.timeout(1500)
def test_the_quickstart_learns_and_its_export_gives_the_same_answers(python, tmp_path):
    output = python("-m", "rl_trainer", "train", EXAMPLES / "quickstart" / "config.yaml")
    run = tmp_path / "runs" / "quickstart"
    history = read_lines(run / "metrics.jsonl")
    assert history[0]["val/exact"] <= 0.2
    assert history[-1]["val/exact"] >= 0.8
    assert 'after:  {"item": ' in output

    records = read_lines(max((run / "validation").iterdir()))
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    chats = [record["prompt"] for record in records]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=32)[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(ids, skip_special_tokens=True)
    # In bfloat16, a near tie may fall the other way in other kernels.
    assert sum(answer != record["completion"] for answer, record in zip(answers, records, strict=True)) <= 1


def test_sft_then_rl_has_its_generators_data():
    for name, rows in runpy.run_path(EXAMPLES / "sft_then_rl" / "make_data.py")["files"]().items():
        assert read_lines(EXAMPLES / "sft_then_rl" / name) == rows


def test_sft_teaches_the_format_rl_mends_its_flaw_and_chat_shows_it(rl, tmp_path, monkeypatch):
    example = shutil.copytree(EXAMPLES / "sft_then_rl", tmp_path / "example", ignore=shutil.ignore_patterns("runs"))
    for name in ("sft", "rl"):
        status, _, errors = rl("train", str(example / f"{name}.yaml"))
        assert status == 0, errors
    sft, grpo = (read_lines(example / "runs" / name / "metrics.jsonl") for name in ("sft", "rl"))
    assert sft[-1]["val/loss"] < 0.5 < 4 < sft[0]["val/loss"]
    assert grpo[0]["val/reward"] <= 0.5
    assert grpo[-1]["val/reward"] >= 0.9
    monkeypatch.setattr("sys.stdin", io.StringIO("I need six waffles today.\n"))
    assert rl("chat", str(example / "runs" / "rl"))[:2] == (0, "6 x waffles\n")


def test_the_coding_data_is_its_generators_and_validation_has_other_names_and_numbers():
    script = runpy.run_path(EXAMPLES / "coding" / "make_data.py")
    for split in ("train", "val"):
        committed = read_lines(EXAMPLES / "coding" / f"{split}.jsonl")
        assert committed == list(script["rows"](split, len(committed)))
    for choices in (script["NAMES"], script["CONSTANTS"]):
        assert not set(choices["train"]) & set(choices["val"])


def test_no_constant_passes_a_coding_task():
    script = runpy.run_path(EXAMPLES / "coding" / "make_data.py")
    for parameter, wording, solution in script["TASKS"]:
        for k in script["CONSTANTS"]["train"] + script["CONSTANTS"]["val"]:
            assert len({repr(solution(value, k)) for value in script["arguments"](parameter, k)}) > 1, wording


def test_a_coding_step_scores_the_real_models_programs_by_their_tests(rl, tmp_path):
    small = ["trainer.steps=1", "trainer.prompts_per_step=1", "data.shuffle=false", "data.val=[]"]
    status, _, errors = rl("train", str(EXAMPLES / "coding" / "config.yaml"), *small)
    assert status == 0, errors
    samples = read_lines(tmp_path / "runs" / "coding" / "samples" / "step-000001.jsonl")
    grade, tests = CodeGrader(RewardConfig()), read_lines(EXAMPLES / "coding" / "train.jsonl")[0]["tests"]
    assert {sample["reward"] for sample in samples} == {0, 1}
    assert all(grade(sample["completion"], tests) for sample in samples if sample["reward"])


def test_gsm8k_samples_and_scores_real_rows(rl, tmp_path):
    small = ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.max_new_tokens=48", "data.val=[]"]
    status, _, errors = rl("train", str(EXAMPLES / "gsm8k" / "config.yaml"), *small)
    assert status == 0, errors
    samples = read_lines(tmp_path / "runs" / "gsm8k" / "samples" / "step-000001.jsonl")
    assert len({sample["completion"] for sample in samples}) == 8
    assert all(sample["reward"] in (0, 1) and "####" in sample["answer"] for sample in samples)


def test_the_custom_trainer_raises_the_reward(python, tmp_path):
    output = python(EXAMPLES / "custom_trainer" / "train.py")
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert len(rewards) == 10
    assert rewards[-1] > rewards[0] + 0.1
    assert (tmp_path / "runs" / "custom_trainer" / "model" / "model.safetensors").is_file()


def test_the_custom_trainer_is_short_and_uses_public_names_only():
    source = (EXAMPLES / "custom_trainer" / "train.py").read_text()
    assert len(source.splitlines()) < 100
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    ours = [(node.module, alias.name) for node in imports if node.module.startswith("rl_") for alias in node.names]
    assert ours
    assert all(name in importlib.import_module(module).__all__ for module, name in ours)
