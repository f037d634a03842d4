"""Continuous batching: at each step finished samples leave and waiting ones enter."""

import asyncio
import contextlib
import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rl_config import LocalSamplerOptions, RolloutConfig, parse_options
from rl_controller.media import prompt_key
from rl_controller.models import CausalLM
from rl_rollout.base import Generation, Request, SamplingParams
from rl_rollout.local.choose import choose
from rl_rollout.local.decoder import Decoder, Row
from rl_rollout.local.plain import PlainDecoder, fastest_correct_mode
from rl_rollout.local.prepacked import Prepacked
from rl_rollout.local.shared import SharedDecoder


@dataclass
class _Job:
    params: SamplingParams
    random: random.Random
    result: asyncio.Future[Generation]
    logprobs: list[float] = field(default_factory=list)


class LocalSampler:
    """Samples from `model`, which may be an engine's own. `progress` counts its decoding steps.

    The cache exists only while there are requests, or while one that `continues` may be extended.
    The model runs on the caller's event loop, one token at a time, so other tasks get a turn between tokens.
    """

    def __init__(self, model: CausalLM, config: RolloutConfig | None = None) -> None:
        config = config or RolloutConfig()
        options = parse_options(LocalSamplerOptions, config.options, "rollout.options")
        fraction = config.memory_fraction
        self._max_bytes = int(model.device.memory_bytes * fraction) if fraction else model.working_bytes
        max_tokens = self._max_bytes // (model.cache_values * model.dtype.itemsize)
        self.model, self.version, self.progress = model, 0, 0
        self._new_decoder: Callable[[], Decoder]
        if model.declined:
            mode = fastest_correct_mode(model)
            self._new_decoder = functools.partial(PlainDecoder, model, max_tokens, options.max_sequences, mode)
        else:
            self._new_decoder = functools.partial(SharedDecoder, model, max_tokens, options.max_sequences)
        self._jobs: dict[Row, _Job] = {}
        # By prompt, so that a group enters together even if its requests came mixed with others.
        self._waiting: dict[tuple[int, ...], list[Row]] = {}
        self._decoder: Decoder | None = None
        self._prepacked: Prepacked | None = None
        self._task: asyncio.Task[None] | None = None
        self._episodes = 0
        # Each weight's copy in host memory, or only its shape, as a meta tensor.
        self._asleep: dict[Tensor, Tensor] = {}
        self._unusable: str | None = None

    async def generate(self, request: Request) -> Generation:
        """See `Sampler.generate`. A sample also ends, as truncated, at the end of the model's context."""
        if self._unusable or self._asleep:
            raise RuntimeError(f"The sampler can't be used: {self._unusable or 'it is asleep, and needs wake'}.")
        prompt, history, info = prompt_key(request.prompt_ids, request.media), tuple(request.history), self.model.info
        if request.media and not info.sees:
            raise ValueError(f"A prompt has pictures, which a {info.config.model_type} model can't take.")
        length = len(prompt) + len(history)
        room = info.context_length - length if info.context_length else request.params.max_new_tokens
        if not prompt or room < 1:
            raise ValueError(f"A prompt has {length} tokens. It needs 1 or more, and room in the model's context.")
        unchecked = history if prompt in self._waiting else prompt + history
        if unchecked and (min(unchecked) < 0 or max(unchecked) >= info.vocab_size):
            raise ValueError(f"A prompt has token ids outside the model's vocabulary of {info.vocab_size}.")
        if self.model.declined:
            prompt, history = prompt + history, ()
        row = Row(prompt, min(request.params.max_new_tokens, room), history, request.continues)
        loop = asyncio.get_running_loop()
        job = self._jobs[row] = _Job(request.params, random.Random(request.seed), loop.create_future())
        self._waiting.setdefault(prompt, []).append(row)
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._serve())
        return await job.result

    @contextlib.contextmanager
    def episode(self, prompt_ids: Sequence[int]) -> Iterator[None]:
        """What was kept for later turns is freed when the last episode ends."""
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1
            if not self._episodes and not self._jobs:
                self._clear()

    def abort(self) -> None:
        """Has every request return at once with what it has, and frees all cache."""
        for row, job in self._jobs.items():
            if not job.result.done():
                job.result.set_result(Generation(row.ids, job.logprobs, "abort", [(0, self.version)]))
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
            own = dict(self.model.module.named_parameters(remove_duplicate=False))
            missing = {id(weight): name for name, weight in reversed(own.items())}
            for name, weight in weights:
                if name not in own or own[name].shape != weight.shape:
                    raise ValueError(f"The sampler's model has no weight {name} of shape {tuple(weight.shape)}.")
                own[name].copy_(weight)
                missing.pop(id(own[name]), None)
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
        if self.model.device.kind != "cpu":
            torch.accelerator.empty_cache()

    def wake(self) -> None:
        """Takes back the memory for the weights, and those that were kept. `load_weights` does so by itself."""
        while self._asleep:
            weight, saved = self._asleep.popitem()
            weight.data = weight.new_empty(saved.shape) if saved.is_meta else saved.to(weight.device)

    def _require_idle(self) -> None:
        if any(not job.result.done() for job in self._jobs.values()):
            raise RuntimeError("Weights can't change while samples are in progress.")
        # Requests that were just cancelled, or may be continued, still hold a cache that the old weights computed.
        self._clear()

    async def _serve(self) -> None:
        keep = False
        try:
            while self._jobs:
                self._decoder = self._decoder or self._new_decoder()
                self._step(self._decoder)
                if self._jobs:
                    await asyncio.sleep(0)
            keep = self._decoder is not None and self._decoder.keeps
        except Exception as error:
            for job in self._jobs.values():
                if not job.result.done():
                    job.result.set_exception(error)
        finally:
            for job in self._jobs.values():
                job.result.cancel()
            if not keep:
                self._clear()

    def _clear(self) -> None:
        self._jobs.clear()
        self._waiting.clear()
        self._decoder = self._prepacked = None

    @torch.inference_mode()
    def _step(self, decoder: Decoder) -> None:
        self._admit(decoder)
        if not decoder.rows:
            return
        rows = decoder.rows
        if self._prepacked is None:
            self._prepacked = Prepacked(self.model, len(rows), max(r.max_new_tokens for r in rows), self._max_bytes)
        with self._prepacked.active():
            logits = decoder.step()
        self.progress += 1
        alike: dict[SamplingParams, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            alike[self._jobs[row].params].append(index)
        finished = set()
        for params, indices in alike.items():
            draws = [self._jobs[rows[index]].random.random() for index in indices]
            chosen = choose(logits if len(alike) == 1 else logits[indices], params, draws)
            for index, token, logprob in zip(indices, *chosen, strict=True):
                if self._record(rows[index], token, logprob):
                    finished.add(rows[index])
        decoder.drop(finished)

    def _admit(self, decoder: Decoder) -> None:
        while self._waiting and self._jobs[next(iter(self._waiting.values()))[0]].result.cancelled():
            del self._jobs[self._pop_waiting()]
        for _ in range(decoder.admit(itertools.chain.from_iterable(self._waiting.values()))):
            self._pop_waiting()

    def _pop_waiting(self) -> Row:
        prompt, rows = next(iter(self._waiting.items()))
        if len(rows) == 1:
            del self._waiting[prompt]
        return rows.pop(0)

    def _record(self, row: Row, token: int, logprob: float) -> bool:
        """Adds the token, and says whether the sample is over."""
        if not math.isfinite(logprob):
            raise FloatingPointError("The model's logits are not finite. Its weights may have diverged.")
        job = self._jobs[row]
        row.ids.append(token)
        job.logprobs.append(logprob)
        stopped = token in self.model.info.stop_ids or token in job.params.stop_ids
        if not job.result.cancelled():
            if not stopped and len(row.ids) < row.max_new_tokens:
                return False
            job.result.set_result(
                Generation(row.ids, job.logprobs, "stop" if stopped else "length", [(0, self.version)])
            )
        del self._jobs[row]
        return True
