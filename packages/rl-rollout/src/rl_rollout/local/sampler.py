"""The local sampler: requests come and go on the caller's event loop, while a decoder batches them."""

import asyncio
import contextlib
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, LocalSamplerOptions, RolloutConfig, parse_options
from rl_controller.media import KINDS, prompt_key
from rl_controller.models import CausalLM
from rl_rollout.base import REPORT_SECONDS, Generation, Request, check_routes
from rl_rollout.local.decoders.base import Decoder
from rl_rollout.local.decoders.paged import PagedDecoder
from rl_rollout.local.decoders.plain import PlainDecoder, fastest_correct_mode
from rl_rollout.local.decoders.runner import Runner
from rl_rollout.local.decoders.trial import fastest_correct_runner
from rl_rollout.local.endings import Endings
from rl_rollout.local.routes import RouteRecorder
from rl_rollout.local.rows import Row, Waiting
from rl_rollout.local.seats import Sample, Seats

# Beyond this many rows, a step's products gain nothing on any device.
_MOST_ROWS = 4096


def rows_that_fit(cache_bytes: int, vocabulary: int) -> int:
    """How many samples may be decoded at once, if they find pages: their logits take an eighth of the cache's size."""
    # The logits, and two float32 copies for the draw.
    return min(max(cache_bytes // 8 // (12 * vocabulary), 8), _MOST_ROWS)


def _refuse_what_needs_replicas(config: RolloutConfig) -> None:
    unusable = {
        f"backend={config.backend}": config.backend not in ("auto", "local"),
        f"devices={config.devices}": (config.devices or 1) > 1,
        "parallel": any(size > 1 for size in vars(config.parallel).values()),
        "urls": bool(config.urls),
    }
    for setting, given in unusable.items():
        if given:
            raise ConfigError(
                f"rollout.{setting} can't apply to a LocalSampler, which samples from one model in this process. "
                "SamplerRegistry.open(model, config.rollout) opens the sampler that the settings describe."
            )


class LocalSampler:
    """Samples from `model`, which may be an engine's own. `progress` counts its decoding steps.

    The cache exists only while there are requests, or while one that `continues` may be extended.
    The model runs on the caller's event loop, a few tokens at a time, so other tasks get their turns in between.
    Only stop strings need the `tokenizer`. With `routes`, a request may ask which experts its tokens took.
    """

    def __init__(
        self,
        model: CausalLM,
        config: RolloutConfig | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        routes: bool = False,
    ) -> None:
        config = config or RolloutConfig()
        _refuse_what_needs_replicas(config)
        options = parse_options(LocalSamplerOptions, config.options, "rollout.options")
        fraction = config.memory_fraction
        max_bytes = int(model.device.memory_bytes * fraction) if fraction else model.working_bytes
        self.model, self.version, self.progress = model, 0, 0
        self._tokenizer = tokenizer
        self._max_bytes = max_bytes
        self._max_rows = options.max_sequences or rows_that_fit(max_bytes, model.info.vocab_size)
        self._recorder = RouteRecorder(model) if routes else None
        self._runner: Runner | None = None
        if model.declined:
            self._plain_mode = fastest_correct_mode(model)
        else:
            self._runner = fastest_correct_runner(model, self._max_rows, max_bytes, self._recorder)
        self._results: dict[Row, asyncio.Future[Generation]] = {}
        self._watched: dict[Row, tuple[Callable[[int, list[int]], None], int]] = {}
        """The `on_ids` of the rows that have one, and how many ids it has been given."""
        self._reported_at = 0.0
        self._waiting = Waiting()
        self._decoder: Decoder | None = None
        self._task: asyncio.Task[None] | None = None
        self._episodes = 0
        # Each weight's copy in host memory, or only its shape, as a meta tensor.
        self._asleep: dict[Tensor, Tensor] = {}
        self._unusable: str | None = None

    async def generate(self, request: Request) -> Generation:
        """See `Sampler.generate`. A sample also ends, as truncated, at the end of the model's context."""
        if self._unusable or self._asleep:
            raise RuntimeError(f"The sampler can't be used: {self._unusable or 'it is asleep, and needs wake'}.")
        row, loop = self._row_for(request), asyncio.get_running_loop()
        result: asyncio.Future[Generation] = loop.create_future()
        self._results[row] = result
        self._waiting.add(row)
        if request.on_ids:
            self._watched[row] = request.on_ids, 0
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._serve())
        try:
            return await result
        except asyncio.CancelledError:
            self._drop(row)
            raise
        finally:
            self._watched.pop(row, None)

    @contextlib.contextmanager
    def episode(self, prompt_ids: Sequence[int]) -> Iterator[None]:
        """What was kept for later turns is freed when the last episode ends."""
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1
            if not self._episodes and not self._results:
                self._clear()

    def abort(self) -> None:
        """Has every request return at once with what it has, and frees all cache."""
        for row in self._waiting:
            self._resolve(Sample(row, np.zeros(0, np.int64), np.zeros(0, np.float32), False), "abort")
        if self._decoder is not None:
            for seat in list(self._decoder.seats.rows):
                self._resolve(self._decoder.drop(seat), "abort")
        self._clear()

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]] | None, version: int) -> None:
        """Takes every weight, by its transformers name. None says that a shared model was changed in place.

        An unknown, missing or misshapen weight is an error, after which nothing is sampled until a load succeeds.
        """
        self._require_idle()
        if weights is not None:
            self.wake()
            self._unusable = "the last load of its weights failed"
            parameters = dict(self.model.module.named_parameters(remove_duplicate=False))
            missing = {id(weight): name for name, weight in reversed(parameters.items())}
            for name, weight in weights:
                if name not in parameters or parameters[name].shape != weight.shape:
                    raise ValueError(f"The sampler's model has no weight {name} of shape {tuple(weight.shape)}.")
                parameters[name].copy_(weight)
                missing.pop(id(parameters[name]), None)
            if missing:
                raise ValueError(
                    f"The sampler got no value for {len(missing)} weights, such as {min(missing.values())}."
                )
            self._unusable = None
        self.version = version

    def sleep(self, keep_weights: bool = False) -> None:
        """Frees the device. Weights that aren't kept, in host memory, must come back through `load_weights`.

        Never do this to an engine's own model.
        """
        self._require_idle()
        if not keep_weights:
            self._unusable = "it has slept, and needs load_weights"
        for weight in self.model.module.parameters():
            self._asleep[weight] = self._asleep.get(weight, weight.data).to("meta" if self._unusable else "cpu")
            weight.data = weight.new_empty(0)
        if self._runner is not None:
            self._runner.forget_graphs()
        if self.model.device.kind != "cpu":
            torch.accelerator.empty_cache()

    def wake(self) -> None:
        """Takes back the memory for the weights, and those that were kept. `load_weights` does so by itself."""
        for weight in list(self._asleep):
            saved = self._asleep[weight]
            weight.data = weight.new_empty(saved.shape) if saved.is_meta else saved.to(weight.device)
            del self._asleep[weight]

    def _row_for(self, request: Request) -> Row:
        prompt, history, info = prompt_key(request.prompt_ids, request.media), tuple(request.history), self.model.info
        if request.media and not info.sees:
            raise ValueError(f"A prompt has pictures, which a {info.config.model_type} model can't take.")
        if request.media and any(len(prompt) - 1 in request.media.places(kind) for kind in KINDS):
            raise ValueError("A prompt ends in a picture. It needs a token after that, as a chat template gives it.")
        if request.params.stop and self._tokenizer is None:
            raise ValueError("Stop strings need a tokenizer: LocalSampler(model, config, tokenizer).")
        length = len(prompt) + len(history)
        room = info.context_length - length if info.context_length else request.params.max_new_tokens
        if not prompt or room < 1:
            raise ValueError(f"A prompt has {length} tokens. It needs 1 or more, and room in the model's context.")
        unchecked = history if prompt in self._waiting else prompt + history
        if unchecked and (min(unchecked) < 0 or max(unchecked) >= info.vocab_size):
            raise ValueError(f"A prompt has token ids outside the model's vocabulary of {info.vocab_size}.")
        check_routes(request, self._recorder is not None)
        resumed = history[len(history) - request.resumed :]
        if self.model.declined:
            prompt, history = prompt + history, ()
        limit = min(request.params.max_new_tokens, room)
        seed, routes_from = operator.index(request.seed), request.routes_from if request.params.routes else None
        return Row(prompt, history, request.params, limit, seed, request.continues, resumed, routes_from)

    def _require_idle(self) -> None:
        if any(not result.done() for result in self._results.values()):
            raise RuntimeError("Weights can't change while samples are in progress.")
        # Requests that were just cancelled, or may be continued, still hold a cache that the old weights computed.
        self._clear()

    async def _serve(self) -> None:
        keep = False
        try:
            while self._results:
                self._decoder = self._decoder or self._new_decoder()
                self._step(self._decoder)
                if self._results:
                    await asyncio.sleep(0)
            keep = self._decoder is not None and self._decoder.keeps
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            for result in self._results.values():
                result.cancel()
            if not keep:
                self._clear()

    def _new_decoder(self) -> Decoder:
        seats = Seats(Endings(self.model.info.vocab_size, self.model.info.stop_ids, self._tokenizer))
        if self._runner is None:
            max_tokens = self._max_bytes // (self.model.cache_values * self.model.dtype.itemsize)
            return PlainDecoder(self.model, seats, max_tokens, self._max_rows, self._plain_mode, self._recorder)
        return PagedDecoder(self._runner, seats, self._max_bytes)

    @torch.inference_mode()
    def _step(self, decoder: Decoder) -> None:
        steps, samples = decoder.advance(self._waiting)
        self.progress += steps
        for sample in samples:
            self._resolve(sample, "stop" if sample.stopped else "length")
        if self._watched and time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._report(decoder.seats)

    def _report(self, seats: Seats) -> None:
        for row, (on_ids, start) in list(self._watched.items()):
            if row in seats.seat_of and len(ids := seats.ids(seats.seat_of[row])) > start:
                self._watched[row], self._reported_at = (on_ids, len(ids)), time.monotonic()
                on_ids(start, ids[start:].tolist())

    def _resolve(self, sample: Sample, reason: Literal["stop", "length", "abort"]) -> None:
        result = self._results.pop(sample.row)
        if not result.done():
            result.set_result(Generation(sample.ids, sample.logprobs, reason, [(0, self.version)], sample.routes))

    def _drop(self, row: Row) -> None:
        if self._results.pop(row, None) is None:
            return
        if self._decoder is not None and row in self._decoder.seats.seat_of:
            self._decoder.drop(self._decoder.seats.seat_of[row])
        else:
            self._waiting.remove(row)

    @torch.inference_mode()
    def _clear(self) -> None:
        self._results.clear()
        self._waiting, self._decoder = Waiting(), None
        if self._runner is not None:
            self._runner.release()
