"""The experts that the local sampler says its tokens took, against plain transformers."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from rl_config import ConfigError, ModelConfig, RolloutConfig
from rl_controller.models.fast_path import compiling
from rl_rollout import Request, SamplerRegistry, SamplingParams
from rl_rollout.local import sampler
from rl_rollout.local.decoders import trial
from rl_rollout.local.decoders.layers import CompiledLayers
from rl_rollout.local.decoders.runner import Runner
from rl_rollout.local.pages import PAGE
from routes import assert_routes_match_transformers, own_routes
from sampling import RunningAhead, coming_and_going, crowd, mixed_requests, sample, sampler_for

ASKING = SamplingParams(max_new_tokens=40, routes=True)


def asking(requests):
    return [replace(request, params=replace(request.params, routes=True)) for request in requests]


@pytest.mark.parametrize(
    ("seed", "family", "ahead"), [(0, "qwen3-moe", True), (1, "stored-buffer", False), (2, "gpt-oss", True)]
)
def test_routes_through_shared_pages_later_turns_and_preemption(monkeypatch, seed, family, ahead):
    if ahead:
        monkeypatch.setattr(trial, "GatheringRunner", RunningAhead)
    path, set_aside = tiny.model_path(family), crowd(monkeypatch)
    local = sampler_for(path, cache_tokens=13 * PAGE, routes=True, max_sequences=12)
    requests, generations = coming_and_going(local, seed, episodes=16, longest=40, routes=True)
    assert_routes_match_transformers(tiny.reference(path), requests, generations)
    assert set_aside
    assert any(request.routes_from for request in requests)


@pytest.mark.parametrize("mode", ["padded", "uncached"])
def test_routes_on_the_plain_path_with_over_256_experts(monkeypatch, tmp_path, mode):
    monkeypatch.setattr("rl_controller.models.CausalLM._try_fast_path", lambda _: "the test says so")
    monkeypatch.setattr(sampler, "fastest_correct_mode", lambda _: mode)
    path = tiny.save_model(tmp_path, "qwen3-moe", num_experts=300, moe_intermediate_size=4)
    requests, generations = coming_and_going(sampler_for(path, routes=True), 0, episodes=6, longest=8, routes=True)
    assert_routes_match_transformers(tiny.reference(path), requests, generations)
    assert generations[0].routes.dtype == np.int16


def test_an_abort_returns_the_routes_so_far_also_of_preempted_samples(monkeypatch):
    path, set_aside = tiny.model_path("qwen3-moe"), crowd(monkeypatch)
    local = sampler_for(path, cache_tokens=8 * PAGE, routes=True)
    requests = [Request([5, 6, 7], ASKING, seed) for seed in range(12)]

    async def run():
        results = asyncio.gather(*map(local.generate, requests))
        while not set_aside:
            await asyncio.sleep(0)
        local.abort()
        return await results

    assert_routes_match_transformers(tiny.reference(path), requests, asyncio.run(run()))


def test_a_sample_that_goes_on_under_new_weights_keeps_the_routes_of_the_old_ones(tmp_path):
    path = tiny.save_model(tmp_path / "old", "qwen3-moe", eos_token_id=None)
    old, new = tiny.reference(path), tiny.reference(path)
    for name, weight in new.named_parameters():
        if name.endswith("gate.weight"):
            weight.data.neg_()

    async def run():
        settings = ModelConfig(path=path, dtype="float32"), RolloutConfig(backend="local")
        async with SamplerRegistry.open(*settings, routes=True) as opened:
            begun = asyncio.Event()
            request = Request([5, 6, 7], replace(ASKING, max_new_tokens=200), on_ids=lambda *_: begun.set())
            result = asyncio.ensure_future(opened.generate(request))
            await begun.wait()
            await opened.load_weights(new.named_parameters(), 1)
            return await result

    generation = asyncio.run(run())
    (_, (switch, _)), ids = generation.versions, [5, 6, 7, *generation.ids[:-1]]
    wanted = np.concatenate([own_routes(old, ids)[: switch + 2], own_routes(new, ids)[switch + 2 :]])
    np.testing.assert_array_equal(np.sort(generation.routes), wanted)


def test_a_compiled_layer_notes_its_routes_in_one_graph_for_all_layers(monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    local = sampler_for(tiny.model_path("qwen3-moe"), "bfloat16", on_cpu=True, routes=True)
    monkeypatch.setattr(local._runner, "prepare", lambda *_: None)
    requests = asking(mixed_requests())
    expected = sample(local, requests)
    layers, decode = CompiledLayers(local.model, enabled=True), local._runner._decode

    def in_compiled_layers(burst, ids):
        if len(ids) == 1:
            return decode(burst, ids)
        with layers.active():
            return decode(burst, ids)

    monkeypatch.setattr(local._runner, "_decode", in_compiled_layers)
    for generation, wanted in zip(sample(local, requests), expected, strict=True):
        np.testing.assert_array_equal(generation.routes, wanted.routes)
    assert (layers.function.active, layers.function.graphs) == (True, 1)
    assert all(type(router).__module__.startswith("transformers.") for router in local.model.info.routers.values())


def test_the_trial_at_load_finds_routes_that_are_misplaced(monkeypatch):
    runner, note = sampler_for(tiny.model_path("qwen3-moe"), routes=True)._runner, Runner._note
    with torch.inference_mode():
        assert trial._samples_agree(runner)
        monkeypatch.setattr(Runner, "_note", lambda self, slots, routes: note(self, slots, routes.roll(1, 1)))
        assert not trial._samples_agree(runner)


def test_routes_need_experts_and_a_sampler_that_was_opened_for_them():
    with pytest.raises(ConfigError, match=r"routing_replay .* no experts"):
        sampler_for(tiny.model_path(), routes=True)
    with pytest.raises(ConfigError, match=r"routing_replay .* Llama4Router"):
        sampler_for(tiny.model_path("llama4"), routes=True)
    with pytest.raises(ValueError, match="routes=True"):
        sample(sampler_for(tiny.model_path("qwen3-moe")), [Request([5], ASKING)])
    with pytest.raises(ValueError, match="routes_from=1"):
        sample(sampler_for(tiny.model_path("qwen3-moe"), routes=True), [Request([5], ASKING, routes_from=1)])
