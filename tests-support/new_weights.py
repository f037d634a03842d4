"""Weights to send to a sampler, and how to tell whether it samples from them."""

import asyncio

import torch

import tiny
from rl_config import ModelConfig
from rl_rollout import Request, SamplerRegistry, SamplingParams


def changed(path, seed):
    """The model, with every weight moved."""
    model = tiny.reference(path).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.1)
    return model


@torch.no_grad()
def gap(model, prompt, samples, temperature=1.0):
    """The largest difference from transformers' log-probs."""
    pairs = [(tiny.logprobs(model, prompt, s.ids, temperature), torch.tensor(s.logprobs)) for s in samples]
    return max((ours - theirs).abs().max().item() for ours, theirs in pairs)


async def assert_opened_sampler_follows(path, config, folder):
    """The sampler starts from the model's own weights, and takes two sets more under one version."""
    prompt = list(range(3, 43))  # More than two blocks of vLLM's prefix cache.
    requests = [Request(prompt, SamplingParams(max_new_tokens=8), seed) for seed in range(3)]
    async with SamplerRegistry.open(ModelConfig(path=path, dtype="float32"), config, weights_folder=folder) as sampler:
        for seed in range(3):
            model = changed(path, seed) if seed else tiny.reference(path)
            if seed:
                await sampler.load_weights(model.named_parameters(), 1)
            assert gap(model, prompt, await asyncio.gather(*map(sampler.generate, requests))) < 1e-4
            if seed == 0 and sampler.capabilities.sleeps:
                await sampler.sleep()
