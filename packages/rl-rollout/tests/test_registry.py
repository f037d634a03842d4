"""`SamplerRegistry` in one process, with the local backend and with another package's."""

import asyncio
import re
from pathlib import Path

import pytest
import torch

import plain_sampler
import tiny
from new_weights import changed, gap
from rl_config import ClusterConfig, ConfigError, ModelConfig, ParallelConfig, RolloutConfig
from rl_controller.models import load_model
from rl_rollout import LocalSampler, Request, SamplerRegistry, SamplerWorker, SamplingParams

PROMPT = [5, 6, 7]
BACKENDS = pytest.mark.parametrize("backend", ["local", "plain"])


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    plain_sampler.install(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its head is tied, and its samples never stop early."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), eos_token_id=None, tie_word_embeddings=True)


def using(path, work, cluster=None, **settings):
    async def main():
        model = ModelConfig(path=path, dtype="float32")
        async with SamplerRegistry.open(model, RolloutConfig(**settings), cluster) as sampler:
            await work(sampler)

    asyncio.run(main())


def draw(sampler, tokens=6):
    params = SamplingParams(max_new_tokens=tokens)
    return asyncio.gather(*(sampler.generate(Request(PROMPT, params, seed)) for seed in range(3)))


@BACKENDS
def test_it_samples_from_the_model_and_then_from_each_set_of_weights(path, backend):
    async def work(sampler):
        assert gap(tiny.reference(path), PROMPT, await draw(sampler)) < 1e-4
        for seed in (1, 2):
            await sampler.load_weights((new := changed(path, seed)).named_parameters(), version=1)
            samples = await draw(sampler)
            assert gap(new, PROMPT, samples) < 1e-4
            assert samples[0].versions == [(0, 1)]

    using(path, work, backend=backend)


@BACKENDS
def test_samples_in_progress_go_on_with_the_new_weights(path, backend):
    async def work(sampler):
        pending = draw(sampler, 200)
        for _ in range(8):
            await asyncio.sleep(0)
        await sampler.load_weights((new := changed(path, 1)).named_parameters(), 5)
        for sample in await pending:
            (_, before), (start, after) = sample.versions
            assert (before, after, len(sample.ids)) == (0, 5, 200)
            expected = tiny.logprobs(new, PROMPT, sample.ids)[start:]
            assert sample.logprobs[start:] == pytest.approx(expected.tolist(), abs=1e-4)

    using(path, work, backend=backend)


def test_weights_that_do_not_fit_leave_the_sampler_as_it_was(path):
    weights, name = dict(changed(path, 1).named_parameters()), "model.norm.weight"

    async def work(sampler):
        for wrong, message in [
            (weights | {"extra": torch.ones(2)}, "no weight extra"),
            (weights | {name: torch.ones(2)}, rf"no weight {name} of shape \(2,\)"),
            ({key: value for key, value in weights.items() if key != name}, f"such as {name}"),
        ]:
            with pytest.raises(ValueError, match=message):
                await sampler.load_weights(wrong.items(), 1)
        assert gap(tiny.reference(path), PROMPT, await draw(sampler)) < 1e-4

    using(path, work)


@BACKENDS
def test_a_sleeping_sampler_says_what_wakes_it(path, backend):
    async def work(sampler):
        await sampler.sleep(keep_weights=True)
        with pytest.raises(RuntimeError, match="needs wake"):
            await draw(sampler)
        await sampler.wake()
        assert gap(tiny.reference(path), PROMPT, await draw(sampler)) < 1e-4
        await sampler.sleep()
        with pytest.raises(RuntimeError, match="only load_weights wakes it"):
            await sampler.wake()
        await sampler.load_weights((new := changed(path, 1)).named_parameters(), 1)
        assert gap(new, PROMPT, await draw(sampler)) < 1e-4

    using(path, work, backend=backend)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "nothing"}, "Installed backends: .*local, plain, .*vllm"),
        ({"backend": "broken"}, "plain_sampler_absent:Plain can't be imported"),
        ({"backend": "undeclared"}, "needs `capabilities"),
        ({"backend": "unrelated"}, "must be a subclass of rl_rollout.SamplerWorker"),
        ({"backend": "plain", "options": {"max_sequences": 2}}, "rollout.options.max_sequences can't apply"),
        ({"backend": "plain", "parallel": ParallelConfig(tensor=2)}, "the plain backend runs each replica on one"),
        ({"backend": "sleepless"}, "rollout.backend=sleepless can't sleep"),
        ({"backend": "apart", "cluster": ClusterConfig(executor="inline")}, "rollout.backend=apart .* needs Ray"),
        ({"backend": "external"}, "rollout.urls is required"),
        ({"urls": ["http://127.0.0.1:1"]}, "rollout.urls is only for rollout.backend=external"),
        ({"memory_fraction": 2}, "rollout.memory_fraction must be"),
    ],
)
def test_what_a_backend_cannot_do_is_refused_by_name(path, settings, message):
    with pytest.raises(ConfigError, match=message):
        using(path, lambda sampler: sampler.sleep(), **settings)


def test_the_readmes_example_runs(path, capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = re.search(r"## Any backend.*?```python\n(.*?)```", readme, re.DOTALL)[1]
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", path), {})
    assert capsys.readouterr().out.endswith("] [(0, 1)]\n")


def test_a_local_sampler_refuses_the_settings_of_other_samplers(path):
    model = load_model(ModelConfig(path=path), tiny.device())
    for name, value in {"backend": "vllm", "devices": 2, "parallel": ParallelConfig(tensor=2), "urls": ["x"]}.items():
        with pytest.raises(ConfigError, match=rf"rollout\.{name}.*SamplerRegistry\.open"):
            LocalSampler(model, RolloutConfig(**{name: value}))


def test_a_life_cycle_method_that_is_not_async_is_refused_where_it_is_defined():
    with pytest.raises(TypeError, match=r"Mine\.sleep must be defined with `async def`"):
        type("Mine", (SamplerWorker,), {"sleep": lambda self, keep_weights: None})
