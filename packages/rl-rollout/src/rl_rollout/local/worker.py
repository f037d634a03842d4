"""The local sampler as a replica."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from rl_config import SAMPLERS, RolloutConfig, renaming
from rl_controller.models import load_model, load_tokenizer
from rl_rollout.base import Generation, Request
from rl_rollout.contract import SamplerWorker
from rl_rollout.local.sampler import LocalSampler


class LocalWorker(SamplerWorker):
    """The `local` backend. In the actor's processes it samples from the engine's own model, if that is lent."""

    capabilities = SAMPLERS["local"]

    def start(self) -> None:
        serving = self.plan.serving
        is_policy = serving.name == "rollout"
        actor: Any = self.get_fused_worker_by_name("actor")
        model = actor.engine.model if actor else None
        self._borrows = model is not None
        if model is None:
            with renaming("model.path" if is_policy else f"{serving.key}.path"):
                model = load_model(serving.model, self.device)
        settings = RolloutConfig(options=serving.options, memory_fraction=self.cache_bytes / model.device.memory_bytes)
        # Only stop strings need the tokenizer, and only the policy has them.
        tokenizer = load_tokenizer(serving.model) if is_policy else None
        self._sampler = LocalSampler(model, settings, tokenizer, routes=serving.routes)

    async def serve(self, request: Request) -> Generation:
        return await self._sampler.generate(request)

    def progress(self) -> int:
        return self._sampler.progress

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(None if self._borrows else weights, version)

    async def abort(self) -> None:
        self._sampler.abort()

    async def sleep(self, keep_weights: bool) -> None:
        self._sampler.abort()
        if not self._borrows:
            self._sampler.sleep(keep_weights)

    async def wake(self) -> None:
        self._sampler.wake()

    def close(self) -> None:
        vars(self).pop("_sampler", None)
