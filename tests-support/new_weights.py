"""Weights to send to a sampler, and how to tell whether it samples from them."""

import torch

import tiny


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
