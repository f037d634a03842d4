"""The kernels' numbers. `test_local_kernels.py` runs this file in a process of its own, for Triton's interpreter."""

import logging
import random

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import tiny
import tiny_vision
from families import MAIN
from rl_config import ModelConfig
from rl_controller.models import load_model
from rl_rollout import LocalSampler, Request, SamplingParams
from rl_rollout.local.decoders import graphed, trial
from rl_rollout.local.decoders.gathered import GatheringRunner
from rl_rollout.local.kernels import attention, draw, work
from rl_rollout.local.pages import PAGE
from routes import assert_routes_match_transformers
from sampling import (
    assert_drawn_by_seed,
    assert_matches_transformers,
    coming_and_going,
    crowd,
    expected_token,
    sample,
    sampler_for,
)

ON_GPU = torch.cuda.is_available()
# Between them they take every branch of the kernels.
KERNEL_KINDS = ["softcap", "gpt-oss", "qwen3.5", "bamba", "stored-buffer"]
# The interpreter takes minutes for latent attention with many rows.
CROWDED = [(5, "qwen3"), (6, "odd-heads"), *([(9, "stored-buffer")] if ON_GPU else [])]


@pytest.fixture(autouse=True)
def patched_once(monkeypatch):
    """The interpreter patches Triton's language anew at each call inside a kernel. Once is enough, and much faster."""
    modules, launch = set(), interpreter.GridExecutor.__call__

    def launch_anew(*arguments, **keywords):
        modules.clear()
        return launch(*arguments, **keywords)

    def call(function, *arguments, **keywords):
        if function.fn.__module__ not in modules:
            modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **keywords)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture
def unchecked(monkeypatch):
    """Samplers take the kernels. The interpreter is slow, so it is spared the trial at load."""
    if not ON_GPU:
        monkeypatch.setattr(trial, "runs_triton", lambda model: True)
        monkeypatch.setattr(
            trial, "_checked_triton", lambda model, rows, recorder: graphed.GraphRunner(model, rows, False, recorder)
        )


def assert_on_kernels(local):
    assert isinstance(local._runner, graphed.GraphRunner)
    assert local._runner.captures == ON_GPU


@pytest.mark.parametrize(("seed", "family"), CROWDED)
def test_rows_that_leave_enter_continue_and_run_out_of_pages(monkeypatch, unchecked, seed, family):
    path, set_aside = tiny.model_path(family), crowd(monkeypatch)
    monkeypatch.setattr(work, "_SHORTEST_SHARE", 8)
    monkeypatch.setattr(graphed, "_TABLE_ENTRIES", 4)
    monkeypatch.setattr(graphed, "bucket_of", lambda rows: rows + rows % 2)
    routes = family == "stored-buffer"
    local = sampler_for(path, cache_tokens=(30 if ON_GPU else 6) * PAGE, routes=routes)
    requests, generations = coming_and_going(local, seed, *((60, 60) if ON_GPU else (4, 20)), routes=routes)
    if routes:
        assert_routes_match_transformers(tiny.reference(path), requests, generations)
    assert_matches_transformers(path, requests, generations)
    assert_drawn_by_seed(path, requests, generations)
    assert set_aside
    assert any(request.history for request in requests)
    assert isinstance(local._runner, graphed.GraphRunner)


def test_long_prompts_and_histories_are_cut_into_shares_and_a_large_group_into_runs(monkeypatch, unchecked):
    monkeypatch.setattr(work, "_SHORTEST_SHARE", 32)
    monkeypatch.setattr(attention, "_QUERY_BYTES", 1024)
    monkeypatch.setattr(graphed, "_PROGRAMS_PER_PROCESSOR", 8)
    path, rng = tiny.model_path(), random.Random(0)
    local, prompt = sampler_for(path), tiny.random_ids(rng, 70, 70)
    requests = [Request(prompt, SamplingParams(max_new_tokens=1), seed) for seed in range(9)]
    requests.append(Request(prompt, SamplingParams(max_new_tokens=10), history=tiny.random_ids(rng, 70, 70)))
    assert_matches_transformers(path, requests, sample(local, requests))
    assert_on_kernels(local)
    assert local._runner.run_tokens == 8
    assert local._runner.steps[8][0].shares.tolist() == [[2, 2]]


@pytest.mark.parametrize("family", [*MAIN, "softcap", "llama4", "mamba2"] if ON_GPU else KERNEL_KINDS)
def test_windows_caps_sinks_and_states(monkeypatch, unchecked, family):
    """A later turn follows one that stops inside a burst, past which the device runs on."""
    monkeypatch.setattr(work, "_SHORTEST_SHARE", 4)
    monkeypatch.setattr(graphed, "bucket_of", lambda rows: rows + 1)
    path, rng = tiny.model_path(family), random.Random(0)
    local, prompt, history = sampler_for(path), tiny.random_ids(rng, 18, 18), tiny.random_ids(rng, 18, 18)
    stopping = SamplingParams(max_new_tokens=3, stop_ids=tuple(range(tiny.VOCAB)))
    requests = [
        Request(prompt, SamplingParams(max_new_tokens=4)),
        Request(prompt, stopping, 1, history, continues=True),
    ]
    generations = sample(local, requests)
    requests.append(Request(prompt, SamplingParams(max_new_tokens=2), 2, [*history, *generations[1].ids, 5]))
    assert_matches_transformers(path, requests, generations + sample(local, requests[2:]))
    assert isinstance(local._runner, graphed.GraphRunner)


def test_pictures(unchecked):
    path, (ids, media, inputs) = tiny_vision.model_path(), tiny_vision.prompts()[0]
    local = LocalSampler(load_model(ModelConfig(path=path, dtype="float32"), tiny.device()))
    (generation,) = sample(local, [Request(ids, SamplingParams(max_new_tokens=3), media=media)])
    mask = [True] * len(generation.ids)
    assert tiny_vision.gap(tiny_vision.reference(path), inputs, generation.ids, generation.logprobs, mask) < 1e-4
    assert isinstance(local._runner, graphed.GraphRunner)


def test_steps_are_kept_when_weights_change_in_place_and_made_again_when_they_move(tmp_path, unchecked):
    path, other = tiny.model_path(), tiny.save_model(tmp_path, initializer_range=0.3)
    local, requests = sampler_for(path), [Request([5, 6, 7], SamplingParams(max_new_tokens=2))]
    sample(local, requests)
    step = local._runner.steps[8]
    local.load_weights(tiny.reference(other).named_parameters(), version=1)
    assert_matches_transformers(other, requests, sample(local, requests))
    assert local._runner.steps[8] is step
    held = [weight.data for weight in local.model.module.parameters()]  # So that the new ones lie elsewhere.
    for weight in local.model.module.parameters():
        weight.data = weight.data.clone()
    local.load_weights(tiny.reference(path).named_parameters(), version=2)
    assert_matches_transformers(path, requests, sample(local, requests))
    assert local._runner.steps[8] is not step
    assert_on_kernels(local)
    del held
    local.sleep()
    assert not local._runner.steps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_draw_over_several_blocks_with_every_cut(monkeypatch, dtype):
    if not ON_GPU:
        monkeypatch.setattr(draw, "_BLOCK", 512)
    rng, vocabulary = random.Random(0), 151_936 if ON_GPU else 1100
    cuts = [{}, {"top_p": 0.9}, {"top_k": 40}, {"top_k": 40, "top_p": 0.5}, {"min_p": 0.02}, {"top_k": 10**6}]
    params = [SamplingParams(temperature=t, **cut) for t in (0.6, 1.3) for cut in cuts] + [
        SamplingParams(temperature=0)
    ]
    draws = [rng.random() for _ in params]
    logits = (2 * torch.randn(len(params), vocabulary, generator=torch.Generator().manual_seed(0)) - 5).to(dtype)
    logits[:, 512:1024] = -torch.inf
    settings = np.array([[own.temperature, own.top_p, own.top_k, own.min_p] for own in params])
    inputs = (x.to(tiny.device().place) for x in (logits, torch.tensor(settings), torch.tensor(np.array(draws))))
    tokens, logprobs = (x.tolist() for x in draw.draw(*inputs))
    assert tokens == [expected_token(*row) for row in zip(logits, params, draws, strict=True)]
    scaled = logits.double() / torch.tensor([[own.temperature or 1] for own in params])
    assert logprobs == pytest.approx(scaled.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_draw_at_its_ends_and_with_logits_that_are_not_finite():
    logits = torch.tensor([[0, 0.2, 0.5, 0.3, 0]] * 4 + [[1, torch.nan, 1, 1, 1]] * 3).log()
    plain, cut, greedy = [1, 1, 0, 0], [1, 0.6, 0, 0], [0, 1, 0, 0]
    settings = torch.tensor([plain, plain, cut, cut, plain, cut, greedy], dtype=torch.float64)
    draws = torch.tensor([0, 1 - 2**-53] * 2 + [0.5] * 3, dtype=torch.float64)
    tokens, logprobs = draw.draw(*(x.to(tiny.device().place) for x in (logits, settings, draws)))
    assert tokens[:4].tolist() == [1, 3, 2, 3]
    assert all(0 <= token < 5 for token in tokens.tolist())
    assert logprobs.isfinite().tolist() == [True] * 4 + [False] * 3


@pytest.mark.parametrize("fault", ["none", "wrong attention", "no compiler"])
def test_the_trial_at_load_keeps_right_kernels_and_gives_way_with_one_line(monkeypatch, caplog, fault):
    attend = attention.attend

    def broken(cache, query, key, value, scale, variant, **layout):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.\nPlease specify one.")
        return attend(cache, query, key, value, scale * (1.2 if fault == "wrong attention" else 1), variant, **layout)

    monkeypatch.setattr(trial, "runs_triton", lambda model: True)
    monkeypatch.setattr(attention, "attend", broken)
    with caplog.at_level(logging.WARNING, "rl_rollout"):
        local = sampler_for(tiny.model_path())
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("rl_")]
    if fault == "none":
        assert_on_kernels(local)
        assert lines == []
    else:
        assert isinstance(local._runner, GatheringRunner)
        (line,) = lines
        assert line.endswith("find C compiler." if fault == "no compiler" else "differ from the model's own.")
        requests = [Request([5, 6], SamplingParams(max_new_tokens=5))]
        assert_matches_transformers(tiny.model_path(), requests, sample(local, requests))
