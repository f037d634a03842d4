import asyncio
import contextlib
import random
from dataclasses import replace

import numpy as np
import pytest
from transformers import masking_utils

import tiny
from rl_rollout import Request, SamplingParams
from rl_rollout.local import sampler
from rl_rollout.local.decoders import gathered
from rl_rollout.local.pages import PAGE
from rl_rollout.local.pools import Pool
from sampling import (
    PARAMS,
    RunningAhead,
    assert_drawn_by_seed,
    assert_matches_transformers,
    coming_and_going,
    crowd,
    mixed_requests,
    record_inputs,
    sample,
    sampler_for,
)


@pytest.mark.parametrize("seed", range(12))
def test_rows_that_leave_enter_continue_and_run_out_of_pages(monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr("rl_rollout.local.decoders.trial.GatheringRunner", RunningAhead)
    rng, set_aside = random.Random(seed), crowd(monkeypatch)
    path = tiny.model_path(rng.choice(["llama", "qwen3", "gpt2", "stored-buffer"]))
    monkeypatch.setattr(gathered, "_GATHERED_TOKENS", rng.choice([1, 300, 2**17]))
    local = sampler_for(path, cache_tokens=(pages := rng.randint(13, 16)) * PAGE, max_sequences=rng.randint(8, 12))
    sizes = record_cache_bytes(local)
    requests, generations = coming_and_going(local, seed, episodes=24, longest=40)
    assert_matches_transformers(path, requests, generations)
    assert_drawn_by_seed(path, requests, generations)
    assert set_aside
    assert max(sizes) == pages * PAGE * local.model.cache_values * 4


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("seed", "family", "pages"),
    [
        (0, "gemma4", 15),
        (1, "gpt-oss", 13),
        (2, "llama4", 14),
        (3, "qwen3.5", 24),
        (4, "nemotron-h", 30),
        (8, "both", 17),
    ],
)
def test_windows_and_states_in_a_crowded_cache(monkeypatch, seed, family, pages, ahead):
    if ahead:
        monkeypatch.setattr("rl_rollout.local.decoders.trial.GatheringRunner", RunningAhead)
    set_aside, path = crowd(monkeypatch), window_and_state(monkeypatch) if family == "both" else tiny.model_path(family)
    local = sampler_for(path, cache_tokens=pages * PAGE, max_sequences=12)
    sizes = record_cache_bytes(local)
    requests, generations = coming_and_going(local, seed, episodes=16, longest=40)
    assert_matches_transformers(path, requests, generations)
    assert_drawn_by_seed(path, requests, generations)
    assert set_aside
    assert max(sizes) <= local._max_bytes


def window_and_state(monkeypatch):
    """A model that has both: Qwen3.5 with a window in its mask."""

    def mask(**arguments):
        return masking_utils.create_causal_mask(**arguments, and_mask_function=masking_utils.sliding_window_overlay(9))

    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.create_causal_mask", mask)
    return tiny.model_path("qwen3.5")


def record_cache_bytes(local):
    """What the cache's tensors take after each of its changes from now on."""
    cache, sizes, reserve = local._runner.cache, [], local._runner.cache.reserve

    def noting():
        reserve()
        sizes.append(sum(x.nbytes for store in {*cache.layers, *cache.states} for x in store.tensors))

    cache.reserve = noting
    return sizes


@pytest.mark.parametrize(
    ("kinds", "pages"), [(["sliding_attention"] * 2, 20), (["sliding_attention", "full_attention"], 80)]
)
def test_pages_behind_a_window_are_let_go(tmp_path, monkeypatch, kinds, pages):
    """Eight samples fill 104 pages of each layer. The window's memory goes to the full layer as that grows."""
    path, set_aside = tiny.save_model(tmp_path, "olmo3", layer_types=kinds, eos_token_id=None), crowd(monkeypatch)
    local = sampler_for(path, cache_tokens=pages * PAGE, on_cpu=True)
    counts, sizes = record_inputs(local), record_cache_bytes(local)
    requests = [Request([5], SamplingParams(max_new_tokens=200), seed) for seed in range(8)]
    assert_matches_transformers(path, requests, sample(local, requests))
    assert (counts, set_aside) == ([8] * 200, [])
    assert max(sizes) <= local._max_bytes


@pytest.mark.parametrize("seed", range(5))
def test_a_pool_keeps_each_units_content_when_it_closes_its_gaps(seed):
    rng, pool, content, held = random.Random(seed), Pool(1), np.zeros(400, int), set()
    for _ in range(30):
        pool.assign(new := rng.sample(sorted(set(range(1, 400)) - held), rng.randint(0, 12)))
        content[pool.places[new]] = new
        held |= set(new)
        pool.release(gone := rng.sample(sorted(held), rng.randint(0, len(held) // 2)))
        held -= set(gone)
        if rng.random() < 0.3:
            old, places = pool.compact()
            content[places] = content[old]
            assert pool.extent == pool.used
        assert pool.used == 1 + len(held)
        assert content[: pool.extent][pool.places[sorted(held)]].tolist() == sorted(held)


def test_a_sample_takes_pages_as_it_grows_and_an_idle_sampler_has_none():
    local = sampler_for(tiny.model_path(), cache_tokens=40 * PAGE, on_cpu=True)
    counts, params = record_inputs(local), SamplingParams(max_new_tokens=200, stop_ids=tuple(range(10, 30)))
    sample(local, [Request([5] * 50, params, seed) for seed in range(8)])
    # With room kept for their longest, only two would fit.
    assert counts[:2] == [49, 8]
    assert not any(local._runner.cache.sizes)


def test_the_number_of_rows_follows_from_memory():
    local = sampler_for(tiny.model_path(), on_cpu=True)
    counts = record_inputs(local)
    sample(local, [Request([5], SamplingParams(max_new_tokens=1), seed) for seed in range(1000)])
    assert counts == [1000]
    assert 1000 < sampler.rows_that_fit(24 * 2**30, 151_936) < 2000
    assert sampler.rows_that_fit(2**30, 151_936) < 100


@pytest.mark.parametrize(("max_sequences", "read"), [(None, 51 + 4 + 14 + 2), (1, 51 + 4 + 14 + 34)])
def test_a_prefix_is_not_read_again_while_a_prompt_that_has_it_is_in_progress(max_sequences, read):
    """Whole pages are shared."""
    rng, path = random.Random(0), tiny.model_path()
    system, turn = tiny.random_ids(rng, 30, 30), tiny.random_ids(rng, 20, 20)
    prompts = [[*system, 9, *turn, 7], [*system, 9, *turn, 5, 6], [*system, 8], [*system, 9, *turn]]
    local = sampler_for(path, max_sequences=max_sequences, on_cpu=True)
    requests = [Request(prompt, SamplingParams(max_new_tokens=9 - 2 * at), at) for at, prompt in enumerate(prompts)]
    counts = record_inputs(local)
    generations = sample(local, requests)
    assert_matches_transformers(path, requests, generations)
    assert sum(counts) - sum(len(generation.ids) for generation in generations) == read


@pytest.mark.parametrize(
    ("family", "max_sequences"), [("llama", 256), ("llama", 3), ("qwen3.5", 3), ("own-attention", 256)]
)
def test_a_prompt_is_read_once_and_a_finished_row_never_again(family, max_sequences):
    local = sampler_for(tiny.model_path(family), max_sequences=max_sequences, on_cpu=True)
    counts = record_inputs(local)
    requests = [Request([start] * 10, SamplingParams(max_new_tokens=n), n) for n in range(1, 9) for start in (5, 6)]
    generations = sample(local, requests)
    drawn = sum(len(generation.ids) for generation in generations)
    # On the fast path each row reads its prompt's last token itself.
    assert sum(counts) == (2 * 10 + drawn - len(requests) if local.model.declined else 2 * 9 + drawn)


def test_a_waiting_row_enters_as_soon_as_one_leaves(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2, on_cpu=True)
    counts = record_inputs(local)
    sample(local, [Request([5, 6, 7], SamplingParams(max_new_tokens=n)) for n in (20, 5, 5, 5, 5)])
    assert counts == [2] + [2] * 20


def in_turns(local):
    """Three turns of each of `mixed_requests`: the requests, their results, and the tokens that they had to read."""
    requests, generations, new = [], [], []

    async def episode(request):
        rng = random.Random(request.seed)
        for turn in range(3):
            requests.append(request := replace(request, continues=turn < 2))
            generations.append(None)
            place = len(requests) - 1
            generations[place] = generation = await local.generate(request)
            added = tiny.random_ids(rng, 0, 6) if turn < 2 else []
            new.append(len(generation.ids) + len(added))
            request = replace(request, history=[*request.history, *generation.ids, *added])
            for _ in range(rng.randrange(25)):
                await asyncio.sleep(0)

    async def run():
        await asyncio.gather(*map(episode, mixed_requests()))

    asyncio.run(run())
    return requests, generations, sum(new) + sum(len(prompt) - 1 for prompt in {tuple(r.prompt_ids) for r in requests})


@pytest.mark.parametrize(
    ("family", "limits"),
    [
        ("qwen3", {}),
        ("llama", {"max_sequences": 3}),
        ("gpt2", {"cache_tokens": 400}),
        ("own-attention", {}),
        ("gemma3", {}),
        ("qwen3.5", {}),
        ("mamba2", {}),
    ],
)
def test_later_turns_equal_transformers_and_read_only_what_is_new(family, limits):
    local = sampler_for(tiny.model_path(family), on_cpu=True, **limits)
    counts = record_inputs(local)
    requests, generations, needed = in_turns(local)
    assert_matches_transformers(tiny.model_path(family), requests, generations)
    if "cache_tokens" in limits:
        assert sum(counts) > needed
    elif not local.model.declined:
        assert sum(counts) == needed


@pytest.mark.parametrize("event", ["none", "weights", "abort", "sleep", "end of the episode"])
def test_what_was_kept_for_a_later_turn_is_dropped(event):
    local, request = (
        sampler_for(tiny.model_path(), on_cpu=True),
        Request([5] * 10, SamplingParams(max_new_tokens=4), continues=True),
    )
    with local.episode(request.prompt_ids) if event == "end of the episode" else contextlib.nullcontext():
        (first,) = sample(local, [request])
    {
        "weights": lambda: local.load_weights(None, version=1),
        "abort": local.abort,
        "sleep": lambda: (local.sleep(keep_weights=True), local.wake()),
    }.get(event, list)()
    counts = record_inputs(local)
    sample(local, [Request([5] * 10, SamplingParams(max_new_tokens=1), history=[*first.ids, 7])])
    assert sum(counts) == (2 if event == "none" else 10 + len(first.ids) + 1)


def test_cancelled_requests_stop_costing_anything(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2, on_cpu=True)
    counts = record_inputs(local)

    async def run():
        long = [asyncio.ensure_future(local.generate(Request([5], SamplingParams(max_new_tokens=200)))) for _ in "abc"]
        kept = asyncio.ensure_future(local.generate(Request([5], PARAMS)))
        for _ in range(3):
            await asyncio.sleep(0)
        for task in long:
            task.cancel()
        return await kept

    assert len(asyncio.run(run()).ids) == 20
    assert sum(counts) < 30
