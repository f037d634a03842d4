import asyncio
import contextlib
import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import tiny
from rl_config import ModelConfig, RolloutConfig
from rl_controller import ClassWithInitArgs, Execute, WorkerGroup, register
from rl_controller.models import load_model
from rl_controller.models.products import scores_of
from rl_controller.replicas import ReplicaSet
from rl_controller.served import ReplicaWorker, ServedReplica
from rl_rollout import LocalSampler, Request, SamplingParams, derive_seed, single_turn
from rl_rollout.local import sampler, shared
from rl_rollout.local.choose import choose
from rl_rollout.routed import RoutedSampler

PARAMS = SamplingParams(max_new_tokens=20, temperature=0.6)


def sampler_for(path, dtype="float32", cache_tokens=None, **options):
    model = load_model(ModelConfig(path=path, dtype=dtype), tiny.device())
    fraction = cache_tokens and (cache_tokens + 0.5) * model.cache_values * 4 / model.device.memory_bytes
    return LocalSampler(model, RolloutConfig(memory_fraction=fraction, options=options))


def sample(local, requests):
    async def run():
        return await asyncio.gather(*map(local.generate, requests))

    return asyncio.run(run())


def mixed_requests(seed=0):
    """Shuffled groups of unequal size and prompt length, whose samples end at different times."""
    rng = random.Random(seed)
    requests = [
        Request(prompt, SamplingParams(max_new_tokens=rng.randint(1, 20), temperature=0.6), rng.randrange(10**9))
        for prompt, size in [
            (tiny.random_ids(rng, n, n), size) for n, size in [(1, 2), (9, 1), (9, 3), (23, 5), (4, 3)]
        ]
        for _ in range(size)
    ]
    rng.shuffle(requests)
    return requests


def assert_matches_transformers(path, requests, generations):
    model = tiny.reference(path)
    for request, generation in zip(requests, generations, strict=True):
        before = [*request.prompt_ids, *request.history]
        wanted = tiny.logprobs(model, before, generation.ids, request.params.temperature or 1.0)
        torch.testing.assert_close(torch.tensor(generation.logprobs), wanted, atol=1e-4, rtol=0)


def record_inputs(local):
    """The number of tokens in each of the model's passes from now on."""
    counts = []
    local.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    return counts


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_equal_transformers_and_batching_changes_no_sample(family):
    path, requests = tiny.model_path(family), mixed_requests()
    generations = sample(sampler_for(path), requests)
    assert_matches_transformers(path, requests, generations)
    for limits in ({"max_sequences": 4}, {"cache_tokens": 90}, {"cache_tokens": 1}):
        again = sample(sampler_for(path, **limits), requests)
        assert [generation.ids for generation in again] == [generation.ids for generation in generations]
        assert_matches_transformers(path, requests, again)


@pytest.mark.parametrize("seed", range(1, 9))
def test_requests_that_arrive_during_decoding(seed):
    rng, path, requests = random.Random(seed), tiny.model_path(), mixed_requests(seed)
    local = sampler_for(path, cache_tokens=rng.randint(40, 300), max_sequences=rng.randint(2, 12))

    async def later(request, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await local.generate(request)

    async def run():
        return await asyncio.gather(*(later(request, rng.randrange(30)) for request in requests))

    assert_matches_transformers(path, requests, asyncio.run(run()))


@pytest.mark.parametrize(("max_sequences", "read"), [(256, 31 + 21 + 2 + 1), (2, 53 + 1 + 1 + 21)])
def test_a_prefix_is_not_read_again_while_a_prompt_that_has_it_is_in_progress(max_sequences, read):
    rng, path = random.Random(0), tiny.model_path()
    system, turn = tiny.random_ids(rng, 30, 30), tiny.random_ids(rng, 20, 20)
    prompts = [[*system, 9, *turn, 7], [*system, 9, *turn, 5, 6], [*system, 8], [*system, 9, *turn]]
    local = sampler_for(path, max_sequences=max_sequences)
    requests = [Request(prompt, SamplingParams(max_new_tokens=9 - 2 * at), at) for at, prompt in enumerate(prompts)]
    counts = record_inputs(local)
    generations = sample(local, requests)
    assert_matches_transformers(path, requests, generations)
    assert sum(counts) - sum(len(generation.ids) - 1 for generation in generations) == read


@pytest.mark.parametrize("mode", ["padded", "unpadded", "uncached"])
def test_each_plain_mode_is_equal(monkeypatch, mode):
    monkeypatch.setattr(sampler, "fastest_correct_mode", lambda _: mode)
    path, requests = tiny.model_path("sliding-window"), mixed_requests()
    assert_matches_transformers(path, requests, sample(sampler_for(path), requests))


@pytest.mark.parametrize("family", ["llama", "sliding-window"])
def test_bfloat16_is_close(family):
    path, requests = tiny.model_path(family), mixed_requests()
    model = tiny.reference(path)
    gaps = [
        torch.tensor(generation.logprobs) - tiny.logprobs(model, request.prompt_ids, generation.ids, 0.6)
        for request, generation in zip(requests, sample(sampler_for(path, "bfloat16"), requests), strict=True)
    ]
    assert torch.cat(gaps).abs().mean() < 0.05


@pytest.mark.parametrize(("family", "max_sequences"), [("llama", 256), ("llama", 3), ("sliding-window", 256)])
def test_a_prompt_is_read_once_and_a_finished_row_never_again(family, max_sequences):
    local = sampler_for(tiny.model_path(family), max_sequences=max_sequences)
    counts = record_inputs(local)
    requests = [Request([start] * 10, SamplingParams(max_new_tokens=n), n) for n in range(1, 9) for start in (5, 6)]
    generations = sample(local, requests)
    assert sum(counts) == 2 * 10 + sum(len(generation.ids) - 1 for generation in generations)


def test_a_waiting_row_enters_as_soon_as_one_leaves(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2)
    counts = record_inputs(local)
    sample(local, [Request([5, 6, 7], SamplingParams(max_new_tokens=n)) for n in (20, 5, 5, 5, 5)])
    assert len(counts) == 20


def record_cache_bytes(monkeypatch):
    sizes, step = [], shared.SharedDecoder.step

    def measured(decoder):
        logits = step(decoder)
        stores = (decoder._prompt_store, decoder._row_store)
        lists = [pair for store in stores for pair in store._layers.values()]
        lists += [copies for rows in decoder._shelf.rows.values() for _, copies in rows]
        lists += [copies for copies, _ in decoder._shelf._prompts.values()]
        sizes.append(sum(x.nbytes for tensors in lists for x in tensors))
        return logits

    monkeypatch.setattr(shared.SharedDecoder, "step", measured)
    return sizes


def test_the_cache_stays_within_its_budget(monkeypatch):
    sizes = record_cache_bytes(monkeypatch)
    sample(sampler_for(tiny.model_path(), cache_tokens=100), mixed_requests())
    token_bytes = 2 * 2 * 16 * 4
    assert 50 * token_bytes < max(sizes) <= 100 * token_bytes


def test_seeds_repeat_and_differ():
    local = sampler_for(tiny.model_path())

    def group(run_seed):
        requests = [Request([5, 6], PARAMS, derive_seed(run_seed, episode)) for episode in range(6)]
        return [tuple(generation.ids) for generation in sample(local, requests)]

    assert group(0) == group(0)
    assert len({*group(0), *group(1)}) == 12


def test_greedy_equals_transformers_also_beside_sampled_requests():
    path = tiny.model_path("qwen3")
    requests = [Request([5, 6, 7], SamplingParams(max_new_tokens=12, temperature=0)), Request([5, 6, 7], PARAMS)]
    generations = sample(sampler_for(path), requests)
    wanted = tiny.reference(path).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12, do_sample=False)
    assert generations[0].ids == wanted[0, 3:].tolist()
    assert_matches_transformers(path, requests, generations)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 0, 3]),
        ({"top_k": 99}, [1, 4, 0, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    logits, params = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log(), SamplingParams(**settings)
    tokens, logprobs = choose(logits.expand(1000, -1), params, [index / 1000 for index in range(1000)])
    counts = Counter(tokens)
    assert [counts[token] for token in range(5)] == pytest.approx([1000 * w / sum(weights) for w in weights], abs=1.5)
    assert all(weights[token] for token in counts)
    # Truncation doesn't enter the log-probs, so they are the trainer's.
    assert logprobs == pytest.approx((logits / params.temperature).log_softmax(-1)[tokens].tolist())


def test_top_p_reaches_past_the_shortlist_in_a_flat_distribution():
    flat, peaked = -torch.arange(5000.0) / 1e4, -torch.arange(5000.0)
    nucleus = int((flat.softmax(-1).cumsum(-1) < 0.9).sum())
    tokens, _ = choose(torch.stack([peaked, flat, flat]), SamplingParams(top_p=0.9), [1 - 1e-9, 1 - 1e-9, 0])
    assert tokens == [2, nucleus, 0]
    assert nucleus > 4000


def test_large_scores_are_not_rounded_to_bfloat16():
    torch.manual_seed(0)
    query, key, value = (torch.randn(4, length, 64) for length in (3, 40, 40))
    inputs = [x.to(tiny.device().place, torch.bfloat16) for x in (query + 8, key / 8 + 8, value)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs))
    actual = scores_of(*inputs[:2], 1 / 8).softmax(-1).bfloat16() @ inputs[2]
    assert (actual - wanted).norm() < 0.02 * wanted.norm()


def test_every_stop_id_ends_a_sample_and_the_generation_config_does_nothing_else(tmp_path):
    path = tiny.save_model(tmp_path)
    settings = {"eos_token_id": [10, 11], "do_sample": True, "top_k": 1, "repetition_penalty": 5.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    requests = [Request([5], SamplingParams(max_new_tokens=12, temperature=2, stop_ids=(12,)), n) for n in range(80)]
    generations, stops = sample(sampler_for(path), requests), {tiny.EOS, 10, 11, 12}
    assert {generation.ids[-1] for generation in generations if generation.finish_reason == "stop"} == stops
    assert not any(stops & set(generation.ids[:-1]) for generation in generations)
    truncated = [generation for generation in generations if generation.finish_reason == "length"]
    assert truncated
    assert all(len(generation.ids) == 12 and generation.ids[-1] not in stops for generation in truncated)
    assert_matches_transformers(path, requests, generations)


@pytest.mark.parametrize("family", ["gpt2", "sliding-window"])
def test_a_sample_ends_with_the_context(tmp_path, family):
    local = sampler_for(tiny.save_model(tmp_path, family, max_position_embeddings=24, eos_token_id=None))
    generations = sample(local, [Request([5] * 20, PARAMS), Request([6] * 8, PARAMS)])
    assert [(len(g.ids), g.finish_reason) for g in generations] == [(4, "length"), (16, "length")]
    for prompt in ([], [5] * 24, [tiny.VOCAB]):
        with pytest.raises(ValueError, match="A prompt has"):
            sample(local, [Request(prompt, PARAMS)])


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
            new.append(len(generation.ids) + len(added) - (turn == 2))
            request = replace(request, history=[*request.history, *generation.ids, *added])
            for _ in range(rng.randrange(25)):
                await asyncio.sleep(0)

    async def run():
        await asyncio.gather(*map(episode, mixed_requests()))

    asyncio.run(run())
    return requests, generations, sum(new) + sum(map(len, {tuple(request.prompt_ids) for request in requests}))


@pytest.mark.parametrize(
    ("family", "limits"),
    [("qwen3", {}), ("llama", {"max_sequences": 3}), ("gpt2", {"cache_tokens": 400}), ("sliding-window", {})],
)
def test_later_turns_equal_transformers_and_read_only_what_is_new(monkeypatch, family, limits):
    local, sizes = sampler_for(tiny.model_path(family), **limits), record_cache_bytes(monkeypatch)
    counts = record_inputs(local)
    requests, generations, needed = in_turns(local)
    assert_matches_transformers(tiny.model_path(family), requests, generations)
    if "cache_tokens" in limits:
        assert max(sizes) <= 400 * local.model.cache_values * 4
        assert sum(counts) > needed
    elif not local.model.declined:
        assert sum(counts) == needed


@pytest.mark.parametrize("event", ["none", "weights", "abort", "sleep", "end of the episode"])
def test_what_was_kept_for_a_later_turn_is_dropped(event):
    local, request = sampler_for(tiny.model_path()), Request([5] * 10, SamplingParams(max_new_tokens=4), continues=True)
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


def test_abort_returns_what_each_request_has(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2)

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


class Replica(ReplicaWorker):
    def __init__(self, local):
        self.local = local

    async def serve(self, request):
        return await self.local.generate(request)

    @register(execute_mode=Execute.RANK_ZERO)
    async def abort(self):
        self.local.abort()


def replica_set(*samplers):
    groups = [WorkerGroup(cls_with_init=ClassWithInitArgs(Replica, local)) for local in samplers]
    return ReplicaSet("rollout", [ServedReplica(group) for group in groups], start=None, max_restarts=0)


def test_routed_replicas_give_the_same_samples_and_each_prompt_goes_to_one():
    replicas, requests = [sampler_for(tiny.model_path()) for _ in range(2)], mixed_requests()
    counts = [record_inputs(replica) for replica in replicas]
    routed = sample(RoutedSampler(replica_set(*replicas)), requests)
    assert all(counts)
    assert sum(map(sum, counts)) == 1 + 9 + 9 + 23 + 4 + sum(len(result.ids) - 1 for result in routed)
    assert [result.ids for result in routed] == [result.ids for result in sample(replicas[0], requests)]


def test_a_paused_sample_continues_under_new_weights(tmp_path):
    old = tiny.save_model(tmp_path / "old", eos_token_id=None)
    new = tiny.save_model(tmp_path / "new", eos_token_id=None, initializer_range=0.3)
    replicas = replica_set(local := sampler_for(old))

    async def run():
        pending = asyncio.ensure_future(RoutedSampler(replicas).generate(Request([5, 6], PARAMS, history=[7])))
        while local.progress < 3:
            await asyncio.sleep(0)
        await replicas.pause()
        local.load_weights(tiny.reference(new).named_parameters(), version=1)
        replicas.resume()
        return await pending

    result = asyncio.run(run())
    first, (split, version) = result.versions
    assert (first, version, len(result.ids), result.finish_reason) == ((0, 0), 1, 20, "length")
    assert 3 <= split < 20
    before, after = (tiny.logprobs(tiny.reference(path), [5, 6, 7], result.ids, 0.6) for path in (old, new))
    wanted = torch.cat([before[:split], after[split:]])
    torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=1e-4, rtol=0)


def test_a_routed_request_fails_or_is_cancelled_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_controller.served._POLL_SECONDS", 0)
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None))
    routed, counts = RoutedSampler(replica_set(local)), record_inputs(local)

    async def run():
        requests = [Request([5], SamplingParams(max_new_tokens=200)), Request([10**6], PARAMS), Request([5], PARAMS)]
        long, bad, kept = (asyncio.ensure_future(routed.generate(request)) for request in requests)
        assert len((await kept).ids) == 20
        with pytest.raises(ValueError, match="outside the model's vocabulary"):
            await bad
        long.cancel()
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0)

    asyncio.run(run())
    assert len(counts) < 40


def test_cancelled_requests_stop_costing_anything(tmp_path):
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), max_sequences=2)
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
