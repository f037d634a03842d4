import asyncio

import pytest
import torch

import tiny
from families import KINDS
from rl_controller.models.fast_path.products import scores_of
from rl_rollout import Request, SamplingParams, single_turn
from rl_rollout.local import sampler
from sampling import (
    PARAMS,
    assert_matches_transformers,
    mixed_requests,
    sample,
    sampler_for,
)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *KINDS])
def test_logprobs_equal_transformers_and_batching_changes_no_sample(family):
    path, requests = tiny.model_path(family), mixed_requests()
    generations = sample(sampler_for(path), requests)
    assert_matches_transformers(path, requests, generations)
    for limits in ({"max_sequences": 4}, {"cache_tokens": 90}, {"cache_tokens": 1}):
        again = sample(sampler_for(path, **limits), requests)
        assert [generation.ids for generation in again] == [generation.ids for generation in generations]
        assert_matches_transformers(path, requests, again)


@pytest.mark.parametrize("mode", ["padded", "unpadded", "uncached"])
def test_each_plain_mode_is_equal(monkeypatch, mode):
    monkeypatch.setattr(sampler, "fastest_correct_mode", lambda _: mode)
    path, requests = tiny.model_path("own-attention"), mixed_requests()
    assert_matches_transformers(path, requests, sample(sampler_for(path), requests))


@pytest.mark.parametrize("family", ["llama", "own-attention", "softcap", "qwen3.5", "nemotron-h"])
def test_bfloat16_is_close(family):
    path, requests = tiny.model_path(family), mixed_requests()
    model = tiny.reference(path)
    gaps = [
        torch.tensor(generation.logprobs) - tiny.logprobs(model, request.prompt_ids, generation.ids, 0.6)
        for request, generation in zip(requests, sample(sampler_for(path, "bfloat16"), requests), strict=True)
    ]
    assert torch.cat(gaps).abs().mean() < 0.05


def test_large_scores_are_not_rounded_to_bfloat16():
    torch.manual_seed(0)
    query, key, value = (torch.randn(4, length, 64) for length in (3, 40, 40))
    inputs = [x.to(tiny.device().place, torch.bfloat16) for x in (query + 8, key / 8 + 8, value)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs))
    actual = scores_of(*inputs[:2], 1 / 8).softmax(-1).bfloat16() @ inputs[2]
    assert (actual - wanted).norm() < 0.02 * wanted.norm()


def test_new_weights_reach_a_repeated_prompt(tmp_path):
    local, other = sampler_for(tiny.model_path()), tiny.save_model(tmp_path, initializer_range=0.3)
    requests = [Request([5, 6, 7], PARAMS)]

    async def run():
        abandoned = asyncio.ensure_future(local.generate(requests[0]))
        for _ in range(3):
            await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="in progress"):
            local.load_weights(None, version=1)
        abandoned.cancel()
        local.load_weights(tiny.reference(other).named_parameters(), version=1)
        return await local.generate(requests[0])

    generation = asyncio.run(run())
    assert generation.versions == [(0, 1)]
    assert_matches_transformers(other, requests, [generation])


def test_an_unknown_or_missing_weight_is_an_error():
    local = sampler_for(tiny.model_path())
    weights = list(tiny.reference(tiny.model_path()).named_parameters())
    with pytest.raises(ValueError, match="no weight nonsense"):
        local.load_weights([*weights, ("nonsense", torch.zeros(1))], version=1)
    with pytest.raises(ValueError, match=r"no value for 1 weights, such as model\.norm\.weight"):
        local.load_weights(weights[:-1], version=1)
    with pytest.raises(RuntimeError, match="the last load of its weights failed"):
        sample(local, mixed_requests())


def test_sleep_frees_the_weights_and_three_cycles_leave_greedy_output_unchanged():
    local, requests = sampler_for(tiny.model_path()), [Request([5, 6], SamplingParams(max_new_tokens=9, temperature=0))]
    before = sample(local, requests)
    for _ in range(3):
        local.sleep()
        assert not any(weight.untyped_storage().nbytes() for weight in local.model.module.parameters())
        local.wake()
        with pytest.raises(RuntimeError, match="needs load_weights"):
            sample(local, requests)
        local.load_weights(tiny.reference(tiny.model_path()).named_parameters(), version=0)
        assert sample(local, requests) == before


def test_sleep_can_keep_the_weights():
    local, requests = sampler_for(tiny.model_path()), mixed_requests()[:2]
    before = sample(local, requests)
    for _ in range(2):
        local.sleep(keep_weights=True)
    assert not any(weight.numel() for weight in local.model.module.parameters())
    with pytest.raises(RuntimeError, match="needs wake"):
        sample(local, requests)
    for _ in range(2):
        local.wake()
    assert sample(local, requests) == before


def test_abort_returns_what_each_request_has(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2, on_cpu=True)

    async def run():
        pending = asyncio.gather(*(local.generate(Request([5], PARAMS, seed)) for seed in range(3)))
        while local.progress < 4:
            await asyncio.sleep(0)
        local.abort()
        return await local.generate(Request([5], PARAMS, 0)), await pending

    whole, parts = asyncio.run(run())
    assert [(len(part.ids), len(part.logprobs), part.finish_reason) for part in parts] == [
        (count, count, "abort") for count in (4, 4, 0)
    ]
    assert (len(whole.ids), whole.ids[:4]) == (20, parts[0].ids)


def test_a_failure_reaches_the_callers_and_the_sampler_recovers():
    local = sampler_for(tiny.model_path())
    good = [(name, weight.detach().clone()) for name, weight in local.model.module.named_parameters()]
    local.load_weights([(name, weight * torch.nan) for name, weight in good], version=1)
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(local, mixed_requests())
    local.load_weights(good, version=2)
    assert_matches_transformers(tiny.model_path(), mixed_requests(), sample(local, mixed_requests()))


def test_a_single_turn_keeps_the_sampled_ids():
    local, request = sampler_for(tiny.model_path()), Request([5, 6], SamplingParams(max_new_tokens=3), 1)
    trajectory = asyncio.run(single_turn(local, request, group_id=4, episode_id=9, row={"answer": 1}))
    (generation,) = sample(local, [request])
    assert (trajectory.prompt_ids, trajectory.response_ids) == ([5, 6], generation.ids)
    assert (trajectory.loss_mask, trajectory.truncated, trajectory.versions) == ([True] * 3, True, [(0, 0)])


@pytest.mark.parametrize("family", ["qwen2", "qwen3-moe", "softcap"])
def test_long_samples_are_equal_also_after_the_weights_change_in_place(tmp_path, family):
    """On a CPU, samples this long are decoded with a prepacked copy of the weights."""
    path, other = tiny.model_path(family), tiny.save_model(tmp_path, family, initializer_range=0.3)
    requests = [Request([5, 6, start], SamplingParams(max_new_tokens=60), start) for start in range(7, 12)]
    local = sampler_for(path)
    assert_matches_transformers(path, requests, sample(local, requests))
    local.model.module.load_state_dict(tiny.reference(other).state_dict())
    assert_matches_transformers(other, requests, sample(local, requests))
    assert not any("forward" in vars(layer) for layer in local.model.module.modules())
