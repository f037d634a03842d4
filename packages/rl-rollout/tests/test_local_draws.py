import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from rl_rollout import LocalSampler, Request, SamplingParams, derive_seed
from rl_rollout.local.choose import choose
from sampling import PARAMS, assert_matches_transformers, sample, sampler_for


def chosen(logits, params, draws):
    settings = np.tile([params.temperature, params.top_p, params.top_k, params.min_p], (len(logits), 1))
    return [x.tolist() for x in choose(logits, settings, np.array(draws))]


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
        ({"min_p": 0.4}, [0, 4, 0, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 0, 9]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    logits, params = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log(), SamplingParams(**settings)
    tokens, logprobs = chosen(logits.expand(1000, -1), params, np.arange(1000) / 1000)
    counts = Counter(tokens)
    assert [counts[token] for token in range(5)] == pytest.approx([1000 * w / sum(weights) for w in weights], abs=1.5)
    assert all(weights[token] for token in counts)
    # Truncation doesn't enter the log-probs, so they are the trainer's.
    assert logprobs == pytest.approx((logits / params.temperature).log_softmax(-1)[tokens].tolist())


def test_top_p_reaches_past_the_shortlist_in_a_flat_distribution():
    flat, peaked = -torch.arange(5000.0) / 1e4, -torch.arange(5000.0)
    nucleus = int((flat.softmax(-1).cumsum(-1) < 0.9).sum())
    tokens, _ = chosen(torch.stack([peaked, flat, flat]), SamplingParams(top_p=0.9), [1 - 1e-9, 1 - 1e-9, 0])
    assert tokens == [2, nucleus, 0]
    assert nucleus > 4000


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


@pytest.mark.parametrize("family", ["gpt2", "own-attention"])
def test_a_sample_ends_with_the_context(tmp_path, family):
    local = sampler_for(tiny.save_model(tmp_path, family, max_position_embeddings=24, eos_token_id=None))
    generations = sample(local, [Request([5] * 20, PARAMS), Request([6] * 8, PARAMS)])
    assert [(len(g.ids), g.finish_reason) for g in generations] == [(4, "length"), (16, "length")]
    for prompt in ([], [5] * 24, [tiny.VOCAB]):
        with pytest.raises(ValueError, match="A prompt has"):
            sample(local, [Request(prompt, PARAMS)])


@pytest.mark.parametrize("family", ["llama", "own-attention"])
def test_a_sample_ends_with_the_token_that_completes_a_stop_string(tmp_path, family):
    local, tokenizer = sampler_for(tiny.save_model(tmp_path, family, eos_token_id=None)), tiny.tokenizer()
    free = sample(local, [Request([5, 6], PARAMS, seed) for seed in range(12)])
    stop = (tokenizer.decode(free[0].ids[9:12]), tokenizer.decode(free[1].ids[4:6]), "</s>")
    stopped = sample(local, [Request([5, 6], replace(PARAMS, stop=stop), seed) for seed in range(12)])
    for whole, cut in zip(free, stopped, strict=True):
        ends = [end for end in range(1, 21) if any(string in tokenizer.decode(whole.ids[:end]) for string in stop)]
        assert (cut.ids, cut.finish_reason) == ((whole.ids[: ends[0]], "stop") if ends else (whole.ids, "length"))
    assert {generation.finish_reason for generation in stopped} == {"stop", "length"}


def test_a_stop_string_may_start_before_an_abort_but_not_in_an_earlier_turn(tmp_path):
    local, greedy = sampler_for(tiny.save_model(tmp_path, eos_token_id=None)), replace(PARAMS, temperature=0)
    (whole,) = sample(local, [Request([5, 6], greedy)])
    params = replace(greedy, max_new_tokens=3, stop=(tiny.tokenizer().decode(whole.ids[:5]),))
    resumed, turn = sample(local, [Request([5, 6], params, history=whole.ids[:4], resumed=n) for n in (4, 0)])
    assert (resumed.ids, resumed.finish_reason, turn.ids) == (whole.ids[4:5], "stop", whole.ids[4:7])


def test_stop_strings_are_refused_without_a_tokenizer():
    with pytest.raises(ValueError, match="need a tokenizer"):
        sample(LocalSampler(sampler_for(tiny.model_path()).model), [Request([5], replace(PARAMS, stop=("a",)))])


@pytest.mark.parametrize("odd", [{"temperature": float("nan")}, {"temperature": 1e-40}, {"max_new_tokens": 2.5}])
def test_settings_that_would_fail_a_whole_batch_are_refused_by_name(odd):
    with pytest.raises(ValueError, match=next(iter(odd))):
        SamplingParams(**odd)


def test_a_numpy_seed_is_the_same_seed():
    first, second = sample(sampler_for(tiny.model_path()), [Request([5, 6], PARAMS, seed) for seed in (3, np.int64(3))])
    assert first.ids == second.ids
