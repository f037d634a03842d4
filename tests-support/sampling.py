"""What the local sampler's tests share."""

import asyncio
import heapq
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

import tiny
from rl_config import ClusterConfig, ModelConfig, RolloutConfig
from rl_controller.models import Device, load_model
from rl_rollout import LocalSampler, Request, SamplingParams
from rl_rollout.local.decoders import gathered, paged
from rl_rollout.local.layout import Layout

PARAMS = SamplingParams(max_new_tokens=20, temperature=0.6)


class RunningAhead(gathered.GatheringRunner):
    """Takes its steps as a GPU does, in bursts that the host sees late, so that the scheduler meets that on a CPU."""

    burst_steps, bursts_ahead = 8, 1

    def _decode(self, burst, ids):
        drawn, layout = [], burst.layout
        for step in ([index] for index in range(len(burst.draws))):
            # An idle row must see something here, or its NaN would reach the scratch page.
            prompt, own = layout.prompt.seen[step], np.maximum(layout.own.seen[step], 1)
            readers = layout.prompt._replace(seen=prompt), layout.own._replace(seen=own)
            single = Layout(layout.positions[step], layout.slots[step], *readers)
            drawn.append(
                super()._decode(replace(burst, layout=single, states=burst.states[step], draws=burst.draws[step]), ids)
            )
            ids = drawn[-1][0][0]
        return [torch.cat(parts) for parts in zip(*drawn, strict=True)]


def sampler_for(path, dtype="float32", cache_tokens=None, on_cpu=False, routes=False, **options):
    """On a GPU if there is one. A test that counts passes or steps asks for the CPU, which runs them singly."""
    device = Device.select(ClusterConfig(device="cpu")) if on_cpu else tiny.device()
    model = load_model(ModelConfig(path=path, dtype=dtype), device)
    fraction = cache_tokens and (cache_tokens + 0.5) * model.cache_values * 4 / model.device.memory_bytes
    return LocalSampler(
        model, RolloutConfig(memory_fraction=fraction, options=options), tiny.tokenizer(), routes=routes
    )


def sample(local, requests):
    async def run():
        return await asyncio.gather(*map(local.generate, requests))

    return asyncio.run(run())


def mixed_requests(seed=0):
    """Shuffled groups of unequal size and prompt length, whose samples end at different times."""
    rng = random.Random(seed)
    requests = [
        Request(prompt, SamplingParams(max_new_tokens=rng.randint(1, 20), temperature=0.6), rng.randrange(10**9))
        for prompt, size in [
            (tiny.random_ids(rng, n, n), size) for n, size in [(1, 2), (9, 1), (9, 3), (23, 5), (4, 3)]
        ]
        for _ in range(size)
    ]
    rng.shuffle(requests)
    return requests


def assert_matches_transformers(path, requests, generations):
    model = tiny.reference(path)
    for request, generation in zip(requests, generations, strict=True):
        before = [*request.prompt_ids, *request.history]
        wanted = tiny.logprobs(model, before, generation.ids, request.params.temperature or 1.0)
        torch.testing.assert_close(torch.tensor(generation.logprobs), wanted, atol=1e-4, rtol=0)


def record_inputs(local):
    """The number of tokens in each of the model's passes from now on. A GPU's graphs call no hook: use a CPU."""
    counts = []
    local.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    return counts


def expected_token(logits, params, uniform):
    """The draw, as plainly as it can be written. Equal logits count in the vocabulary's order."""
    if params.temperature == 0:
        return int(logits.argmax())
    weights, tokens = (logits.double() / params.temperature).softmax(-1), torch.arange(len(logits))
    if params.top_k or params.top_p < 1 or params.min_p:
        weights, tokens = weights.sort(descending=True, stable=True)
        weights = weights[: params.top_k or None]
        weights = weights[weights.cumsum(0) - weights < params.top_p * weights.sum()]
        weights = weights[weights >= params.min_p * weights[0]]
    return int(tokens[int((weights.cumsum(0) <= uniform * weights.sum()).sum())])


def assert_drawn_by_seed(path, requests, generations):
    """Each token is the one that transformers' logits and the seed's next uniform number give."""
    model = tiny.reference(path)
    for request, generation in zip(requests, generations, strict=True):
        rng = random.Random(request.seed)
        logits = tiny.distributions(model, [*request.prompt_ids, *request.history], generation.ids).detach()
        assert generation.ids == [expected_token(own, request.params, rng.random()) for own in logits]


def coming_and_going(local, seed, episodes, longest, routes=False):
    """Episodes of up to three turns, with all kinds of settings, that begin at any time. Some others are cancelled."""
    rng, done = random.Random(seed), []
    system = tiny.random_ids(rng, 18, 18)
    prompts = [tiny.random_ids(rng, 1, 3), *(system + tiny.random_ids(rng, 0, 16) for _ in range(2))]
    cuts = [{}, {}, {"temperature": 0}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.9}, {"min_p": 0.1}]

    async def pause(rng, most):
        for _ in range(rng.randrange(most)):
            await asyncio.sleep(0)

    async def episode(rng):
        prompt, history, routed = rng.choice(prompts), [], 0
        for later in reversed(range(rng.choice([1, 1, 2, 3]))):
            await pause(rng, 6)
            settings = {"temperature": rng.choice([0.7, 1.0]), **rng.choice(cuts)}
            params = SamplingParams(max_new_tokens=rng.randint(1, longest), routes=routes, **settings)
            request = Request(prompt, params, rng.randrange(2**64), history, continues=later > 0, routes_from=routed)
            done.append((request, generation := await local.generate(request)))
            routed += len(generation.routes) if routes else 0
            history = [*history, *generation.ids, *tiny.random_ids(rng, 0, 6)]

    async def abandoned(rng):
        task = asyncio.ensure_future(local.generate(Request(rng.choice(prompts), SamplingParams(max_new_tokens=99))))
        await pause(rng, longest // 4)
        task.cancel()

    async def run():
        tasks = [episode] * episodes + [abandoned] * (episodes // 4)
        await asyncio.gather(*(task(random.Random(rng.random())) for task in tasks))

    asyncio.run(run())
    return [request for request, _ in done], [generation for _, generation in done]


def crowd(monkeypatch):
    """Lets rows in with no room to grow, so that they run out of pages. Returns the seats that get set aside."""
    set_aside, push = [], heapq.heappush
    monkeypatch.setattr(paged, "_HEADROOM", 1)
    noting = SimpleNamespace(**vars(heapq) | {"heappush": lambda heap, x: (set_aside.append(x), push(heap, x))})
    monkeypatch.setattr(paged, "heapq", noting)
    return set_aside
