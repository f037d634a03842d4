"""The local sampler and the router, on prompts with pictures."""

import asyncio
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tiny
import tiny_vision
from rl_config import ModelConfig
from rl_controller.models import load_model
from rl_rollout import Generation, LocalSampler, Request, SamplingParams
from rl_rollout.agents.messages import as_text
from rl_rollout.routed import RoutedSampler

PARAMS = SamplingParams(max_new_tokens=4)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
def test_logprobs_are_those_of_transformers_over_two_turns_and_a_picture_is_encoded_once(family):
    path, prompts = tiny_vision.model_path(family), tiny_vision.prompts(family)
    model, reference = load_model(ModelConfig(path=path, dtype="float32"), tiny.device()), tiny_vision.reference(path)
    sampler, calls = LocalSampler(model), []
    next(model.module.model.children()).register_forward_hook(lambda *_: calls.append(1))

    async def episode(ids, media, inputs, seed):
        with sampler.episode(ids):
            first = await sampler.generate(request := Request(ids, PARAMS, seed, continues=True, media=media))
            history = [*first.ids, tiny_vision.IMAGE, 5]
            second = await sampler.generate(replace(request, history=history))
        logprobs = [*first.logprobs, 0, 0, *second.logprobs]
        return inputs, history + second.ids, logprobs, [logprob != 0 for logprob in logprobs]

    async def episodes():
        return await asyncio.gather(*(episode(*prompt, seed) for prompt in prompts for seed in range(2)))

    assert prompts[0][0] == prompts[1][0]
    assert max(tiny_vision.gap(reference, *made) for made in asyncio.run(episodes())) < 1e-4
    assert len(calls) == (3 if family == "idefics3" else 4)


def test_an_image_from_a_tool_is_not_shown_as_its_repr():
    with pytest.raises(ValueError, match="Images from tools"):
        as_text(tiny_vision.picture(0))


def test_the_router_tells_equal_ids_apart_by_their_pictures_and_a_group_sends_them_once():
    (ids, first, _), (_, second, _), *_ = tiny_vision.prompts()
    keys = []

    async def serve(key, request, on_partial):
        keys.append(key)
        return Generation([5], [0.0], "stop", [(0, 0)])

    for media in (first, pickle.loads(pickle.dumps(first)), second, None):
        asyncio.run(RoutedSampler(SimpleNamespace(serve=serve)).generate(Request(ids, PARAMS, media=media)))
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]
    assert len(set(keys)) == 3
    group = [Request(ids, PARAMS, seed, media=first) for seed in range(8)]
    assert len(pickle.dumps(group)) < 1.5 * len(pickle.dumps(group[0]))
