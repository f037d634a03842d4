"""vLLM through `SamplerRegistry.open`, with no trainer."""

import asyncio

import pytest

import tiny
import vllm_server
from new_weights import changed, gap
from rl_config import ModelConfig, RolloutConfig
from rl_rollout import Request, SamplerRegistry, SamplingParams

# More than two blocks of the prefix cache.
PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its experts are stored in another form than they have in memory."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3-moe", tie_word_embeddings=True)


async def follow(path, config, folder):
    """The sampler starts from the model's own weights, and takes two sets more under one version."""
    async with SamplerRegistry.open(ModelConfig(path=path, dtype="float32"), config, weights_folder=folder) as sampler:
        for seed in range(3):
            model = changed(path, seed) if seed else tiny.reference(path)
            if seed:
                await sampler.load_weights(model.named_parameters(), 1)
            requests = [Request(PROMPT, SamplingParams(max_new_tokens=8), index) for index in range(3)]
            assert gap(model, PROMPT, await asyncio.gather(*map(sampler.generate, requests))) < 1e-4
            if seed == 1 and sampler.capabilities.sleeps:
                await sampler.sleep()
    assert not list(folder.iterdir())


def test_a_replica(path, tmp_path):
    asyncio.run(follow(path, RolloutConfig(backend="vllm", options={"max_sequences": 2}), tmp_path))


def test_a_server_that_holds_an_earlier_callers_weights(path, tmp_path):
    with vllm_server.serving(path) as url:
        for _ in range(2):
            asyncio.run(follow(path, RolloutConfig(backend="external", urls=[url]), tmp_path))
