"""The C++ kernels for decoding on a CPU, against transformers and torch."""

import logging
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tiny
from rl_controller.models.fast_path import FULL
from rl_rollout import Request, SamplingParams
from rl_rollout.local.decoders import trial
from rl_rollout.local.decoders.gathered import GatheringRunner
from rl_rollout.local.layout import Layout
from rl_rollout.local.native import library
from rl_rollout.local.native.runner import NativeRunner
from rl_rollout.local.pages import PAGE
from routes import assert_routes_match_transformers
from sampling import assert_drawn_by_seed, assert_matches_transformers, coming_and_going, crowd, sample, sampler_for

SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 6, "initializer_range": 0.1}
KINDS = {
    "softcap": {},
    "gpt-oss": {},
    "gemma4": {"global_head_dim": 64, "initializer_range": 0.05},
    "qwen3.5": {"linear_key_head_dim": 24, "linear_value_head_dim": 64, "initializer_range": 0.05},
    "nemotron-h": {"mamba_head_dim": 32},
}


@pytest.fixture(autouse=True)
def also_for_tiny_models(monkeypatch):
    monkeypatch.setattr(trial, "_NATIVE_PARAMETERS", 0)


def native_sampler(path, *arguments, **options):
    local = sampler_for(path, *arguments, on_cpu=True, **options)
    assert isinstance(local._runner, NativeRunner)
    return local


@pytest.mark.parametrize(("seed", "family"), [*enumerate(["qwen2", "qwen3", "qwen3-moe", "logit-scale"])])
def test_rows_that_leave_enter_continue_and_run_out_of_pages(tmp_path, monkeypatch, seed, family):
    path, set_aside = tiny.save_model(tmp_path, family, **SIZES), crowd(monkeypatch)
    routes = family == "qwen3-moe"
    local = native_sampler(path, cache_tokens=14 * PAGE, routes=routes)
    requests, generations = coming_and_going(local, seed, 16, longest=40, routes=routes)
    if routes:
        assert_routes_match_transformers(tiny.reference(path), requests, generations)
    assert_matches_transformers(path, requests, generations)
    assert_drawn_by_seed(path, requests, generations)
    assert set_aside


@pytest.mark.parametrize("family", KINDS)
def test_windows_caps_sinks_and_states(tmp_path, family):
    path = tiny.save_model(tmp_path, family, **SIZES | KINDS[family])
    requests, generations = coming_and_going(native_sampler(path), seed=0, episodes=8, longest=40)
    assert_matches_transformers(path, requests, generations)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3.5"])
def test_bfloat16_is_close(tmp_path, family):
    path = tiny.save_model(tmp_path, family, **SIZES | KINDS.get(family, {}))
    requests, generations = coming_and_going(native_sampler(path, "bfloat16"), seed=0, episodes=40, longest=30)
    model = tiny.reference(path)
    for request, generation in zip(requests, generations, strict=True):
        before, temperature = [*request.prompt_ids, *request.history], request.params.temperature or 1
        gaps = torch.tensor(generation.logprobs) - tiny.logprobs(model, before, generation.ids, temperature)
        assert gaps.abs().max() < 0.1


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_products_of_any_row_count_are_exact_but_for_one_rounding(tmp_path, name):
    """They are ours in float32 with AVX2, and in bfloat16 with AMX. Else torch's, which not all have in bfloat16."""
    operations = native_sampler(tiny.save_model(tmp_path, "qwen2", **SIZES), name)._runner.operations
    dtype = torch.float32 if operations.copies(torch.nn.Linear(32, 32)) else getattr(torch, name)
    rng = random.Random(0)
    torch.manual_seed(0)
    for rows in (1, 8, 9, 15, 16, 17, 33, 65, 256, 300):
        inputs, bias = 32 * rng.randint(1, 5), rng.random() < 0.5
        layers = [torch.nn.Linear(inputs, 32 * rng.randint(1, 3), bias).to(dtype) for _ in range(rng.randint(1, 3))]
        x = (4 * torch.randn(rows, inputs)).to(dtype)
        with torch.no_grad():
            linear = operations.linear(rows, *layers)
            exact = torch.cat(
                [F.linear(x.float(), m.weight.float(), m.bias.float() if bias else None) for m in layers], 1
            )
            other = torch.randn_like(exact).to(dtype)
            wanted = [exact, F.silu(exact), exact * other, exact + other]
            actual = [linear(x), linear(x, "swish"), linear(x, "mul", other), linear(x, "add", other)]
        for one, expected in zip(actual, wanted, strict=True):
            torch.testing.assert_close(one.float(), expected, rtol=1e-5 if dtype == torch.float32 else 2**-7, atol=1e-4)


@pytest.mark.parametrize(("processor", "bfloat16"), [("sapphirerapids", 1), ("skylake-avx512", 0), ("x86-64-v2", 0)])
def test_the_kernels_compile_for_other_processors(monkeypatch, processor, bfloat16):
    flags = [flag.replace("native", processor) for flag in library._FLAGS]
    monkeypatch.setattr(library, "_FLAGS", flags)
    monkeypatch.setattr(library.ctypes, "CDLL", lambda path: Path(path).read_bytes())  # This one may not run them.
    built = library.library.__wrapped__(PAGE=PAGE, KEY_HEADS=2, GROUP=6, KEY_SIZE=128, VALUE_SIZE=96, BFLOAT16=bfloat16)
    assert b"attend" in built


def test_the_trial_at_load_crosses_a_window_that_is_longer_than_its_samples(tmp_path, monkeypatch):
    path, in_pool = tiny.save_model(tmp_path, "sliding-window", **SIZES, sliding_window=200), Layout.in_pool
    native_sampler(path)
    monkeypatch.setattr(Layout, "in_pool", lambda layout, places, span: in_pool(layout, places, FULL))
    assert type(sampler_for(path, on_cpu=True)._runner) is GatheringRunner


@pytest.mark.parametrize("fault", ["no compiler", "failed compilation", "odd sizes", "wrong result"])
def test_it_gives_way_with_one_line(tmp_path, monkeypatch, caplog, fault):
    path = tiny.model_path() if fault == "odd sizes" else tiny.save_model(tmp_path, **SIZES)
    if fault == "wrong result":
        monkeypatch.setattr("rl_rollout.local.cache.Cache.transpose_keys", lambda cache: None)
    else:
        monkeypatch.setattr("rl_rollout.local.native.runner.library", library.library.__wrapped__)
        monkeypatch.setenv("CXX", "no-such-compiler" if fault == "no compiler" else "false")
    with caplog.at_level(logging.WARNING):
        local = sampler_for(path, on_cpu=True)
    assert type(local._runner) is GatheringRunner
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("rl_")]
    causes = {"no compiler": "no-such-compiler", "failed compilation": "false failed", "odd sizes": "32 divides"}
    assert causes.get(fault, "differ from the model's own") in line
    requests = [Request([5, 6], SamplingParams(max_new_tokens=20))]
    assert_matches_transformers(path, requests, sample(local, requests))
