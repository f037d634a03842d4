"""What whole runs can't show of a vLLM replica. An engine is slow to start, so the tests share one."""

import asyncio
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from new_weights import changed, gap
from rl_config import ClusterConfig, ConfigError, ModelConfig, ParallelConfig, RolloutConfig, Serving
from rl_config.sections.vllm import check_vllm_options
from rl_controller.ray import start_ray
from rl_controller.replicas.replica_set import ReplicaDown
from rl_controller.transport import HandoffSender
from rl_rollout import Request, SamplerRegistry, SamplingParams
from rl_rollout.vllm.arguments import argument_names
from vllm_replica import replica

# In order, in one process: one of them kills the engine.
pytestmark = pytest.mark.xdist_group("replica")

# More than two blocks of the prefix cache.
PROMPT = list(range(3, 43))
DECLARED, CONTEXT = 7, 200


@pytest.fixture(scope="module", autouse=True)
def on_ray():
    with start_ray():
        yield


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A mixture of experts with a tied head, whose generation config would make sampling greedy."""
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3-moe", tie_word_embeddings=True, eos_token_id=None)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "max_new_tokens": 2, "eos_token_id": DECLARED}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def running(path, on_ray):
    with replica(path, max_tokens=CONTEXT, options={"max_num_batched_tokens": 32, "max_sequences": 16}) as running:
        # Small buckets, so that a layer's tensors come in several.
        running.connect(HandoffSender(tiny.device().place, bucket_bytes=4096))
        yield running


@pytest.fixture
def model(path, running):
    model = tiny.reference(path)
    assert running.sync(model.named_parameters(), 0) is None
    return model


def test_log_probs_are_at_the_temperature_and_before_top_p_and_top_k(running, model):
    plain = running.sample(PROMPT, 16, temperature=0.6)
    assert gap(model, PROMPT, plain, 0.6) < 1e-4
    assert len({tuple(sample.ids) for sample in plain}) > 8
    narrow = running.sample(PROMPT, 8, temperature=0.6, top_k=3, top_p=0.9)
    assert gap(model, PROMPT, narrow, 0.6) < 1e-4
    for sample in narrow:
        likeliest = tiny.distributions(model, PROMPT, sample.ids).topk(3).indices
        assert (likeliest == torch.tensor(sample.ids)[:, None]).any(1).all()
    (greedy,) = running.sample(PROMPT, temperature=0)
    assert greedy.ids == tiny.distributions(model, PROMPT, greedy.ids).argmax(-1).tolist()
    assert gap(model, PROMPT, [greedy]) < 1e-4


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_min_p_leaves_out_unlikely_tokens_and_log_probs_are_before_it(running, model, top_p):
    samples = running.sample(PROMPT, 8, temperature=0.8, min_p=0.3, top_p=top_p)
    assert gap(model, PROMPT, samples, 0.8) < 1e-4
    best = torch.cat([tiny.distributions(model, PROMPT, sample.ids, 0.8).amax(-1) for sample in samples])
    shares = (torch.tensor([value for sample in samples for value in sample.logprobs]) - best).exp()
    assert 0.299 < shares.min() < 0.9


def test_a_sample_ends_with_the_token_that_completes_a_stop_string(running, model):
    tokenizer = tiny.tokenizer()
    seed, whole = max(enumerate(running.sample(PROMPT, 16, max_new_tokens=60)), key=lambda pair: len(pair[1].ids))
    assert len(whole.ids) > 40
    for end in (5, 20, len(whole.ids)):
        params = SamplingParams(max_new_tokens=60, stop=(tokenizer.decode(whole.ids[end - 5 : end]),))
        (cut,) = running.serve(Request(PROMPT, params, seed))
        assert (cut.ids, cut.finish_reason) == (whole.ids[:end], "stop")
        assert gap(model, PROMPT, [cut]) < 1e-4


def test_tokens_are_drawn_as_often_as_the_model_says(running, model):
    first = [sample.ids[0] for sample in running.sample(PROMPT[:2], 400, max_new_tokens=1, temperature=0.6)]
    expected = tiny.distributions(model, PROMPT[:2], [0], 0.6)[0].exp()
    assert (torch.tensor(first).bincount(minlength=tiny.VOCAB) / 400 - expected).abs().max() < 0.08


def test_a_sample_depends_on_its_seed_alone(running, model):
    request = Request(PROMPT, SamplingParams(max_new_tokens=12), seed=5)
    (alone,) = running.serve(request)
    split = replace(request, prompt_ids=PROMPT[:9], history=PROMPT[9:])
    assert running.sample(PROMPT, 8)[5].ids == alone.ids == running.serve(split)[0].ids


def test_a_stream_gives_the_first_ids_of_the_same_sample(running, model):
    request, partials, seen = Request(PROMPT, SamplingParams(max_new_tokens=100, temperature=0)), [], []
    streamed = running.run(running.served.stream(request, partials.append))
    for start, ids in partials:
        assert start == len(seen)
        seen += ids
    assert streamed.ids == running.serve(request)[0].ids
    assert seen
    assert seen == streamed.ids[: len(seen)]


def test_a_sample_ends_with_any_stop_id_or_at_a_limit(running, model):
    samples = running.sample(PROMPT, 32, temperature=2, max_new_tokens=24, stop_ids=(11,))
    assert {sample.ids[-1] for sample in samples if sample.finish_reason == "stop"} == {DECLARED, 11}
    assert {len(sample.ids) for sample in samples if sample.finish_reason == "length"} == {24}
    assert not {DECLARED, 11} & {token for sample in samples for token in sample.ids[:-1]}
    last = running.sample([3] * (CONTEXT - 2), 4, temperature=2)
    assert {len(sample.ids) for sample in last if sample.finish_reason == "length"} == {2}
    for bad in ([], [3] * CONTEXT, [tiny.VOCAB]):
        with pytest.raises(ValueError, match=r"empty|length|vocabulary"):
            running.sample(bad)


def test_a_cache_reset_that_fails_is_an_error_and_an_abort_returns_the_ids_so_far(running, model):
    async def main():
        served, params = running.served, SamplingParams(max_new_tokens=CONTEXT, temperature=0.6)
        before = await served.call("steps")
        samples = asyncio.gather(*(served.serve(Request(PROMPT[:2], params, seed)) for seed in range(500)))
        while await served.call("steps") < before + 3:
            await asyncio.sleep(0.01)
        assert "could not clear its prefix cache" in await served.call("try_clear")
        await served.abort()
        return [sample for sample in await samples if sample.finish_reason == "abort"]

    aborted = running.run(main())
    assert any(not sample.ids for sample in aborted)
    assert gap(model, PROMPT[:2], [sample for sample in aborted if sample.ids], 0.6) < 1e-4
    idle = running.call("steps")
    assert running.sample(PROMPT)[0].finish_reason != "abort"
    assert running.call("steps") > idle


def test_sleep_wake_and_sync_change_nothing(running, model):
    (before,) = running.sample(PROMPT, temperature=0)
    for version, keep in enumerate((False, True, False), 1):
        for _ in range(2):
            running.call("sleep", keep)
        with pytest.raises(RuntimeError, match="asleep"):
            running.sample(PROMPT)
        assert running.sync(model.named_parameters(), version) is None
        for _ in range(2):
            running.call("wake")
        (after,) = running.sample(PROMPT, temperature=0)
        assert (after.ids, after.versions) == (before.ids, [(0, version)])
        assert after.logprobs == pytest.approx(before.logprobs, abs=1e-5)
    running.call("sleep", True)
    running.call("wake")
    assert running.sample(PROMPT, temperature=0)[0].ids == before.ids
    running.call("sleep", False)
    running.call("wake")
    with pytest.raises(RuntimeError, match="no weights"):
        running.sample(PROMPT)


def test_new_weights_count_only_once_the_prefix_cache_is_cleared(path, running, model):
    running.sample(PROMPT)
    for version, clear in enumerate((True, False, True), 1):
        new = changed(path, version)
        assert running.sync(new.named_parameters(), version, clear) is None
        error = gap(new, PROMPT, running.sample(PROMPT, 4))
        assert error < 1e-4 if clear else error > 0.05, error


def test_an_unknown_or_missing_name_fails_the_sync(running, model):
    weights, name = dict(model.named_parameters()), "model.layers.0.self_attn.k_proj.weight"
    assert "no weight extra.bias" in running.sync([("extra.bias", torch.ones(2)), *weights.items()], 1)
    assert f"no weight {name} of shape (2,)" in running.sync((weights | {name: torch.ones(2)}).items(), 1)
    assert f"such as {name}" in running.sync([item for item in weights.items() if item[0] != name], 1)
    with pytest.raises(RuntimeError, match="no weights"):
        running.sample(PROMPT)


def test_max_sequences_reaches_vllm_and_the_argument_names_read_from_its_source_are_right(running):
    most, fields = running.call("arguments")
    assert most == 16
    assert sorted(fields) == sorted(argument_names())


def test_a_dead_engine_is_down(running):
    os.kill(running.call("engine_pid"), signal.SIGKILL)
    with pytest.raises(ReplicaDown, match="engine has died"):
        running.call("connect", [])


def test_options_that_are_ours_or_unknown_are_refused(path):
    for name in ("tensor_parallel_size", "override_generation_config", "gpu_memory_utilization"):
        with pytest.raises(ConfigError, match=f"rollout.options.{name}"):
            check_vllm_options({name: 1}, ParallelConfig(), "rollout")
    check_vllm_options({"max_num_seqs": 1}, ParallelConfig(tensor=2, data=2, expert=4), "rollout")
    with pytest.raises(ConfigError, match="expert=2 must be 1 or 4"):
        check_vllm_options({}, ParallelConfig(tensor=2, data=2, expert=2), "rollout")
    with pytest.raises(ConfigError, match=r"options\.max_num_seqs is vLLM's name for rollout\.options\.max_sequences"):
        check_vllm_options({"max_num_seqs": 1, "max_sequences": 1}, ParallelConfig(), "rollout")
    misspelt = RolloutConfig(backend="vllm", options={"enable_prefix_cashing": False})
    with pytest.raises(ConfigError, match=r"options\.enable_prefix_cashing .* enable_prefix_caching"):
        SamplerRegistry.check(Serving.for_sampler(ModelConfig(path=path), misspelt, ClusterConfig()))
