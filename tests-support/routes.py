"""What the tests of the samplers' routes share."""

import asyncio
import random

import numpy as np
import torch

import tiny
from rl_config import EngineConfig, ModelConfig
from rl_controller import Batch
from rl_engines import FsdpEngine
from rl_rollout import Request, SamplingParams, single_turn
from rl_trainer.sampling.experience import without_routes


def own_routes(model, ids):
    """The experts that plain transformers chooses for these ids, as sorted [tokens, layers, chosen]."""
    chosen = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(lambda _, __, output: chosen.append(output[2])) for router in routers]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack([x.flatten(0, -2) for x in chosen], 1).sort().values.numpy()


def assert_routes_match_transformers(model, requests, generations):
    for request, generation in zip(requests, generations, strict=True):
        if not generation.ids:
            assert generation.routes is None
            continue
        wanted = own_routes(model, [*request.prompt_ids, *request.history, *generation.ids[:-1]])
        np.testing.assert_array_equal(np.sort(generation.routes), wanted[request.routes_from :])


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
