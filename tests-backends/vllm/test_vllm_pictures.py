"""A vLLM replica on prompts with pictures, against plain transformers."""

import torch

import tiny
import tiny_vision
from rl_controller.ray import start_ray
from rl_controller.transport import HandoffSender
from rl_rollout import Request, SamplingParams
from vllm_replica import replica


def test_logprobs_are_those_of_transformers_before_and_after_a_sync():
    path, prompts = tiny_vision.model_path(), tiny_vision.prompts()
    model, params = tiny_vision.reference(path).requires_grad_(False), SamplingParams(max_new_tokens=4)

    def largest_gap(history):
        gaps = []
        # One after the other, so that each meets the prefix cache of those before. The first two have equal ids.
        for ids, media, inputs in prompts:
            for sample in running.serve(*(Request(ids, params, seed, history, media=media) for seed in range(2))):
                logprobs = [0.0] * len(history) + sample.logprobs
                mask = [False] * len(history) + [True] * len(sample.ids)
                gaps.append(tiny_vision.gap(model, inputs, history + sample.ids, logprobs, mask))
        return max(gaps)

    with start_ray(), replica(path, max_tokens=128) as running:
        assert largest_gap([]) < 1e-4
        assert largest_gap([5, tiny_vision.IMAGE, tiny_vision.VIDEO, 6]) < 1e-4
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.05)
        running.connect(HandoffSender(tiny.device().place))
        running.call("sleep", False)
        assert running.sync(model.named_parameters(), 1) is None
        running.call("wake")
        assert largest_gap([]) < 1e-4
