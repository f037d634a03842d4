"""What a sampler backend implements: a worker that we start, or a client of servers that the user runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, ModelConfig, RolloutConfig, SamplerCapabilities, Serving
from rl_controller import Execute, register
from rl_controller.models import Device
from rl_controller.replicas import ReplicaWorker
from rl_controller.transport import Source, open_receiver
from rl_rollout.base import Generation, Request


@dataclass(frozen=True, kw_only=True)
class ReplicaPlan:
    """What the driver decided for a replica. Only the worker knows its device, so two of these are functions."""

    serving: Serving
    """The model, the layout and the options."""
    ranks: int
    """How many ranks of the worker's group take part. The actor's group may have more."""
    sleeps: bool
    """Whether it will be put to sleep."""
    max_tokens: int | None = None
    """The longest prompt and response together. None: the model's context."""
    select_device: Callable[[], Device]
    cache_bytes: Callable[[Device], int]
    """What the cache may take of a device."""


class SamplerWorker(ReplicaWorker, ABC):
    """A backend whose replicas we start, with one worker on each device.

    A subclass sets `capabilities` and defines `start`, `serve` and `load_weights`; with `capabilities.sleeps` also
    `sleep` and `wake`. One whose replicas have several devices defines `connect` and `receive` instead of
    `load_weights`. See `ReplicaWorker` for these, and for `abort`, `check_health` and `progress`.
    """

    capabilities: ClassVar[SamplerCapabilities]

    def __init__(self, plan: ReplicaPlan) -> None:
        self.plan = plan
        if self.takes_part:
            self.start()

    @classmethod
    def check(cls, serving: Serving) -> None:
        """Refuses what `capabilities` can't tell without the backend's library. The driver calls it before a start."""

    @property
    def takes_part(self) -> bool:
        return self.rank < self.plan.ranks

    @cached_property
    def device(self) -> Device:
        return self.plan.select_device()

    @property
    def cache_bytes(self) -> int:
        return self.plan.cache_bytes(self.device)

    @abstractmethod
    def start(self) -> None:
        """Loads `self.plan.serving.model` onto `self.device`."""

    @abstractmethod
    async def serve(self, request: Request) -> Generation:
        """One sample. It is called many times at once, and cancelling it drops the request."""

    async def stream(self, request: Request, report: Callable[[Any], None]) -> Generation:
        if self.capabilities.streams:
            request = replace(request, on_ids=lambda start, ids: report((start, ids)))
        return await self.serve(request)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Takes all weights, by their transformers names, and drops all that was computed with the old ones.

        No request is in progress, and the replica may be asleep. Copy each tensor before taking the next.
        """
        raise TypeError(f"{type(self).__name__} must define load_weights")

    @register(execute_mode=Execute.RANK_ZERO)
    async def receive_inline(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """As `receive`, for a replica in the driver's own process."""
        self.load_weights(weights, version)

    async def connect(self, sources: list[Source]) -> None:
        if len(sources) > 1:
            raise TypeError(f"{type(self).__name__} must define connect and receive for a replica of several devices")
        self._receiver = open_receiver(sources[0], self.device.place)

    async def receive(self, version: int) -> None:
        self.load_weights(self._receiver.receive(), version)


class SamplerServer(ABC):
    """A backend with `capabilities.external`: the driver's client of one of `rollout.urls`.

    A coroutine raises `ReplicaDown` if the server is at fault.
    """

    capabilities: ClassVar[SamplerCapabilities]

    @abstractmethod
    def __init__(
        self, url: str, config: RolloutConfig, model: ModelConfig, tokenizer: PreTrainedTokenizerBase, *, updates: bool
    ) -> None:
        """With `updates` the server is ours alone, and `load` comes first, as it may hold another run's weights."""

    @abstractmethod
    async def serve(self, request: Request) -> Generation:
        """One sample. It is called many times at once, and cancelling it drops the request."""

    @abstractmethod
    async def abort(self) -> None:
        """Has the requests in progress return at once, with what they have so far."""

    @abstractmethod
    async def check(self) -> None:
        """Raises if the server can't serve."""

    @abstractmethod
    async def load(self, folder: Path, version: int) -> None:
        """Has the server read new weights from a Hugging Face folder, which it must see under the same path."""

    @abstractmethod
    def wait_until_up(self) -> None:
        """Gives the user's supervisor `rollout.timeout_seconds` to bring the server back."""

    async def sleep(self, keep_weights: bool) -> None:
        raise ConfigError("The servers at rollout.urls can't be put to sleep: their devices aren't ours.")

    async def wake(self) -> None:  # noqa: B027
        """A server never sleeps."""

    def close(self) -> None:  # noqa: B027
        """Releases what the client holds. The server goes on."""


SamplerClass = type[SamplerWorker] | type[SamplerServer]
