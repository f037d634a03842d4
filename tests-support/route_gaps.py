"""How far sampler and trainer are apart on a mixture of experts, with and without replay."""

import asyncio
import random

import tiny
from rl_config import EngineConfig, ModelConfig
from rl_controller import Batch
from rl_engines import FsdpEngine
from rl_rollout import Request, SamplingParams, single_turn
from rl_trainer.sampling.experience import without_routes


def save_mixture(folder):
    """The model whose gap the docs give. With many experts, rounding often changes which are chosen."""
    sizes = {"num_hidden_layers": 5, "num_experts": 32, "num_experts_per_tok": 4, "hidden_size": 64}
    return tiny.save_model(folder, "qwen3-moe", **sizes, mlp_only_layers=[0], norm_topk_prob=True, eos_token_id=None)


async def gaps_in_bfloat16(path, sampler, seed=0):
    """The mean absolute difference from the engine's log-probs, without replay and with it, over 64 samples."""
    rng, params = random.Random(seed), SamplingParams(max_new_tokens=32, routes=True)
    prompts = [tiny.random_ids(rng, 20, 40) for _ in range(16)]
    requests = [Request(prompt, params, rng.randrange(2**32)) for prompt in prompts for _ in range(4)]
    episodes = [
        single_turn(sampler, request, group_id=row // 4, episode_id=row) for row, request in enumerate(requests)
    ]
    batch = Batch.from_trajectories(await asyncio.gather(*episodes))
    engine = FsdpEngine(ModelConfig(path=path, dtype="bfloat16"), EngineConfig(), tiny.device())
    scores = [engine.forward(given).logprobs for given in (without_routes(batch), batch)]
    free, replayed = (float((x - batch.flat("sampler_logprobs")).abs().mean()) for x in scores)
    print(f"The gap in bfloat16 is {free:.4f} without replay, and {replayed:.4f} with it.")
    return free, replayed
