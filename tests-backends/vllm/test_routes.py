"""The experts that vLLM says its tokens took, and what replaying them does to the gap in bfloat16."""

import asyncio
from dataclasses import replace

import numpy as np

import tiny
from rl_config import ModelConfig, RolloutConfig
from rl_rollout import Request, SamplerRegistry, SamplingParams
from route_gaps import gaps_in_bfloat16, save_mixture
from routes import own_routes


def test_the_gap_in_bfloat16_is_smaller_with_vllms_routes_which_outlast_a_stop_and_new_weights(tmp_path):
    path = save_mixture(tmp_path)
    model, request = tiny.reference(path), Request(list(range(3, 43)), SamplingParams(max_new_tokens=120, routes=True))

    def assert_near_transformers(request, generation):
        """Rounding changes some. At a wrong place, about an eighth would agree."""
        wanted = own_routes(model, [*request.prompt_ids, *request.history, *generation.ids[:-1]])[request.routes_from :]
        assert generation.routes.shape == wanted.shape
        assert (generation.routes[..., None] == wanted[..., None, :]).any(-1).mean() > 0.8

    async def run():
        settings = ModelConfig(path=path, dtype="bfloat16"), RolloutConfig(backend="vllm")
        async with SamplerRegistry.open(*settings, routes=True) as sampler:
            free, replayed = await gaps_in_bfloat16(path, sampler)
            assert 0 < replayed < 0.8 * free

            whole = await sampler.generate(request)
            stop = tiny.tokenizer().decode(whole.ids[4:9])
            cut = await sampler.generate(replace(request, params=replace(request.params, stop=(stop,))))
            assert cut.finish_reason == "stop"
            assert_near_transformers(request, cut)
            later = replace(request, history=[*cut.ids, 5, 6], routes_from=len(cut.routes))
            assert_near_transformers(later, await sampler.generate(later))
            assert (await sampler.generate(Request([5], SamplingParams(max_new_tokens=2)))).routes is None

            begun = asyncio.Event()
            result = asyncio.ensure_future(sampler.generate(replace(request, on_ids=lambda *_: begun.set())))
            await begun.wait()
            await sampler.load_weights(model.named_parameters(), 1)
            resumed = await result
            assert len(resumed.versions) == 2
            assert_near_transformers(request, resumed)
            assert resumed.routes.dtype == np.uint8

    asyncio.run(run())
