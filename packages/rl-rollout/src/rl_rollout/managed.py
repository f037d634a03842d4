"""A sampler of any backend, with its life cycle, as `SamplerRegistry.open` gives it."""

import asyncio
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from rl_config import ConfigError, Serving
from rl_controller.models import load_skeleton
from rl_controller.replicas import ReplicaDown, ReplicaSet
from rl_rollout.base import Generation, Request, check_routes
from rl_rollout.routed import RoutedSampler
from rl_rollout.weights import checked_weights

NamedWeights = list[tuple[str, Tensor]]


class Delivery(Protocol):
    """How weights get from the caller's process to the replicas."""

    through_host: bool
    """Whether they go through host memory."""

    async def send(self, weights: NamedWeights, version: int) -> None: ...


class ManagedSampler(RoutedSampler):
    """The replicas of one backend as one `Sampler`.

    A sample that is in progress during `load_weights` or `sleep` goes on afterwards, from the ids that it has.
    A replica that goes down isn't started again, and its requests go to the others.
    """

    def __init__(self, serving: Serving, replicas: ReplicaSet[Any], delivery: Delivery | None) -> None:
        super().__init__(replicas)
        self.backend, self.capabilities = serving.backend, serving.capabilities
        self._model, self._records_routes, self._delivery = serving.model, serving.routes, delivery
        self._asleep = False
        self._has_weights = True
        self._changing = asyncio.Lock()

    async def generate(self, request: Request) -> Generation:
        if self._asleep:
            raise RuntimeError(f"The sampler is asleep, and needs {'wake' if self._has_weights else 'load_weights'}.")
        if request.media and not self.capabilities.takes_media:
            raise ValueError(f"A prompt has pictures, and rollout.backend={self.backend} takes only text.")
        check_routes(request, self._records_routes)
        return await super().generate(request)

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes every weight, by its transformers name, and wakes the sampler.

        An unknown, missing or misshapen weight is an error, which leaves the sampler as it was.
        """
        if self._delivery is None:
            raise ConfigError(
                f"rollout.backend={self.backend} reads weights from files. To send some, open the sampler with "
                "weights_folder=, a folder that its servers see under the same path."
            )
        staged = []
        for name, weight in checked_weights(self._skeleton, weights):
            staged.append((name, weight.detach().cpu() if self._delivery.through_host else weight.detach()))
        async with self._changing:
            await self._replicas.each(lambda replica: replica.check())
            for index, down in self._replicas.down.items():
                raise ReplicaDown(f"Replica {index} is down, so open the sampler again. {down}") from down
            try:
                await self._replicas.pause()
                await self._delivery.send(staged, version)
            except BaseException as error:
                # The replicas may now hold a mixture of weights.
                self._replicas.give_up(ReplicaDown(f"A load of weights failed, so open the sampler again. {error}"))
                self._asleep = False
                raise
            self._has_weights = True
            await self._wake()

    async def sleep(self, keep_weights: bool = False) -> None:
        """Frees the devices. Weights that aren't kept, in host memory, must come back through `load_weights`."""
        if not self.capabilities.sleeps:
            raise ConfigError(f"rollout.backend={self.backend} can't sleep. See the sampler's capabilities.sleeps.")
        async with self._changing:
            self._asleep = True
            self._has_weights &= keep_weights
            await self._replicas.pause()
            await self._replicas.each(lambda replica: replica.sleep(keep_weights))

    async def wake(self) -> None:
        """Takes the devices back after a sleep that kept the weights."""
        async with self._changing:
            if not self._has_weights:
                raise RuntimeError("The sampler slept without keep_weights=True, so only load_weights wakes it.")
            await self._wake()

    async def _wake(self) -> None:
        if self._asleep:
            await self._replicas.each(lambda replica: replica.wake())
            self._asleep = False
        self._replicas.resume()

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        return load_skeleton(self._model)
