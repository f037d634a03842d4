"""Runs the model on a paged cache, as the scheduler lays it out. Subclasses bring the attention and the draw."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_controller.media import Shown, media_of
from rl_controller.models import CausalLM
from rl_controller.models.fast_path import CAUSAL, Attention, Runs, Variant, upload
from rl_rollout.local.cache import Cache, LayerCache
from rl_rollout.local.decoders.states import Reading
from rl_rollout.local.layout import Burst, Layout, Segment
from rl_rollout.local.routes import Noted, RouteRecorder
from rl_rollout.local.seats import Integers

PagedAttention = Callable[[LayerCache, Tensor, Tensor, Tensor, float, Variant], Tensor]
"""Stores a pass's keys and values in a layer's cache, and attends. The rest is as for `Attention`."""


class Drawn:
    """A burst's tokens and log-probs, on their way to the host."""

    def __init__(self, tokens: Tensor, logprobs: Tensor) -> None:
        self._tokens, self._logprobs = (x.to("cpu", non_blocking=True, copy=True) for x in (tokens, logprobs))
        self._arrived = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def result(self) -> tuple[Integers, NDArray[np.float32]]:
        """Waits for them. Both are [steps, rows]."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tokens.numpy(), self._logprobs.numpy()


class Runner(abc.ABC):
    """It lasts as long as the sampler. Its cache lasts from `prepare` to `release`, and the weights stay meanwhile."""

    burst_steps = 1
    """The most steps between two looks by the host."""
    bursts_ahead = 0
    """How many bursts run while the host looks at the one before."""

    def __init__(self, model: CausalLM, max_rows: int, recorder: RouteRecorder | None = None) -> None:
        self.model, self.max_rows, self.recorder, self.cache = model, max_rows, recorder, Cache(model)
        self._noted: list[Noted] = []
        self._newest = torch.zeros(max_rows, dtype=torch.int64, device=model.device.place)

    @abc.abstractmethod
    def prepare(self, rows: int, new_tokens: int) -> None:
        """Gets ready for about this much work, with the weights as they are now."""

    def release(self) -> None:
        self.cache.free()
        self._noted = []

    def forget_graphs(self) -> None:  # noqa: B027  # Only a GPU's runner has any.
        """Frees what outlasts `release`."""

    def read(self, segments: Sequence[Segment]) -> None:
        """Fills the cache, in passes that keep the device busy. A segment may see those before it."""
        start = tokens = 0
        for end, segment in enumerate(segments, 1):
            tokens += len(segment.ids)
            if tokens >= self.model.device.busy_tokens or end == len(segments):
                self._read(segments[start:end])
                start, tokens = end, 0

    def decode(self, burst: Burst) -> Drawn:
        seats, inputs = self.upload(burst.seats), self.upload(burst.inputs)
        tokens, logprobs = self._decode(burst, torch.where(inputs < 0, self._newest[seats], inputs))
        self._newest[seats] = tokens[-1]
        return Drawn(tokens, logprobs)

    def take_noted(self) -> list[Noted]:
        """The routes of the passes since the last call. They reach the host before the last burst's tokens do."""
        noted, self._noted = self._noted, []
        return noted

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        """A copy on the device, for which the host doesn't wait."""
        return upload(array, self.model.device.place)

    @abc.abstractmethod
    def _reading(self, layout: Layout) -> PagedAttention:
        """The attention of one pool's layers for a pass over segments."""

    @abc.abstractmethod
    def _decode(self, burst: Burst, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and log-probs, as [steps, rows]."""

    def in_layers(self, by_pool: Sequence[PagedAttention]) -> Attention:
        """For one pass, in which each layer attends once."""
        layers = iter(self.cache.layers)

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
        ) -> Tensor:
            cache = next(layers)
            variant = variant._replace(span=self.cache.spans[cache.pool])
            return by_pool[cache.pool](cache, query, key, value, scale, variant)

        return attend

    def _read(self, segments: Sequence[Segment]) -> None:
        layout = Layout.of(segments)
        starts = itertools.accumulate((len(segment.ids) for segment in segments), initial=0)
        shown = [
            (start, media)
            for start, segment in zip(starts, segments, strict=False)
            if not segment.own_pages and (media := media_of(segment.prompt.key))
        ]
        ids = self.upload(np.concatenate([segment.ids for segment in segments]))
        positions = self.upload(_with_pictures(layout.positions, shown))
        inputs: dict[str, Any] = {"position_ids": positions, **({"shown": shown} if shown else {})}
        if self.cache.states:
            places = self.upload(self.cache.state_places([segment.state for segment in segments]))
            inputs["recurrence"] = Reading(self.cache, Runs(layout.own.counts, ids.device), places)
        attention = self.in_layers([self._reading(part) for part in self.cache.in_pools(layout)])
        with self._recording(layout.slots):
            self.model.hidden(ids[None], attention, **inputs)

    @contextlib.contextmanager
    def _recording(self, slots: Integers) -> Iterator[None]:
        """Goes around one pass, and notes its routes if there is a recorder."""
        if self.recorder is None:
            yield
            return
        with self.recorder.noting() as choices:
            yield
        self._note(slots, self.recorder.routes(choices)[None])

    def _note(self, slots: Integers, routes: Tensor) -> None:
        self._noted.append(Noted(slots, routes.to("cpu", non_blocking=True, copy=True)))


def _with_pictures(positions: Integers, shown: Shown) -> Integers:
    """A pass's positions, with those that the model gives to each prompt up to its last picture, on several axes."""
    for start, media in shown:
        if (given := media.tensors.get("positions")) is not None:
            if positions.ndim == 2:
                positions = np.stack([positions] * len(given))
            # They reach one token further, which may be the prompt's last, and so in no segment.
            positions[:, 0, start : start + given.shape[1] - 1] = given[:, :-1].numpy()
    return positions
