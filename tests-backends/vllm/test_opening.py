"""vLLM through `SamplerRegistry.open`, with no trainer. test_training.py does the same with `vllm serve`."""

import asyncio

import tiny
from new_weights import assert_opened_sampler_follows
from rl_config import RolloutConfig


def test_a_replica_follows_the_callers_weights(tmp_path):
    path = tiny.save_model(tmp_path, "qwen3-moe", tie_word_embeddings=True)
    asyncio.run(assert_opened_sampler_follows(path, RolloutConfig(backend="vllm", options={"max_sequences": 2}), None))
