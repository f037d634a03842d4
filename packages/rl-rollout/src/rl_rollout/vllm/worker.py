"""A replica whose rank 0 runs one vLLM engine over the devices of all its ranks, on one node or several."""

import asyncio
import functools
import gc
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rl_config import SAMPLERS, Serving
from rl_config.checks import check_vllm_temperature
from rl_config.support.imports import quick_imports
from rl_controller.media import Media
from rl_controller.models import load_info, load_tokenizer
from rl_controller.replicas import ReplicaDown
from rl_controller.transport import Source
from rl_rollout.base import REPORT_SECONDS, Generation, Request, check_routes
from rl_rollout.contract import SamplerWorker
from rl_rollout.stops import kept_length
from rl_rollout.vllm.arguments import check_argument_names
from rl_rollout.vllm.processes import note_shared_memory, take_node
from rl_rollout.vllm.routes import expert_layers, routes_of

_DEAD = "Its vLLM engine has died. The cause is in the output above."
# Looking for stop strings after each token would take longer than sampling a few tokens in vain.
_TOKENS_BETWEEN_LOOKS = 16


class VllmWorker(SamplerWorker):
    """The `vllm` backend. It serves a `Request`, or for a classifier a list of ids."""

    capabilities = SAMPLERS["vllm"]

    @classmethod
    def check(cls, serving: Serving) -> None:
        check_argument_names(serving)

    def start(self) -> None:
        serving, sleeps = self.plan.serving, self.plan.sleeps
        self._node = node = take_node(serving, self.rank)
        if node is None:
            return
        device, cache_bytes = self.device, self.cache_bytes
        self._model, self._generates, self._sleeps = serving.model, serving.task == "generate", sleeps
        info = load_info(serving.model) if self._generates else None
        self._stop_ids = info.stop_ids if info else frozenset()
        self._expert_layers = expert_layers(info) if info and serving.routes else []
        self._vision = info.config if info and info.sees else None
        with quick_imports():
            from rl_rollout.vllm.engine import engine_config, start_engine
            from rl_rollout.vllm.follower import follow, report_start

            gc.freeze()
        limits = [self.plan.max_tokens, info.context_length if info else None]
        config = engine_config(serving, node, device, cache_bytes, limits, sleeps, self._vision is not None)
        if node.rank:
            self._follower = follow(serving, node, config)
            note_shared_memory()
            return
        self._engine = start_engine(serving, config)
        note_shared_memory()
        report_start(node)
        self._version, self._steps, self._numbers = 0, 0, itertools.count()
        self._running: set[str] = set()
        self._asleep: set[str] = set()
        self._prepared, self._has_weights = not self._generates, True
        # Held to submit a request and for each change of state, so a request meets one version of the weights.
        self._turn = asyncio.Lock()
        process = self._engine.output_processor.process_outputs

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._steps += 1
            return process(*args, **kwargs)

        self._engine.output_processor.process_outputs = counted

    async def serve(self, request: Any) -> Any:
        """A `Generation` for a `Request`, or a classifier's logits for a list of ids."""
        from vllm.exceptions import VLLMClientError

        try:
            return await (self._generate if self._generates else self._classify)(request)
        except VLLMClientError as error:
            raise ValueError(str(error)) from None
        except Exception:
            await self.check_health()
            raise

    def progress(self) -> int:
        return self._steps

    async def abort(self) -> None:
        if self._generates:
            async with self._turn:
                await self._alive(self._engine.abort(list(self._running)))

    async def check_health(self) -> None:
        if self._engine.errored:
            raise ReplicaDown(_DEAD)

    async def sleep(self, keep_weights: bool) -> None:
        """Frees the device. Weights that aren't kept in host memory must come again, by `receive`."""
        if not self._sleeps:
            raise RuntimeError("This replica was built with sleeps=False.")
        async with self._turn:
            if "weights" not in self._asleep:
                await self._prepare()
                await self._alive(self._engine.sleep(1 if keep_weights else 2, "abort" if self._generates else "wait"))
                self._asleep = {"weights", "kv_cache"}
                self._has_weights &= keep_weights

    async def wake(self) -> None:
        async with self._turn:
            await self._wake(*self._asleep)

    async def connect(self, sources: list[Source]) -> None:
        """One source for each rank's device."""
        async with self._turn:
            # Engines that share experts step together. One that stopped alone would wait for the others for ever.
            await self._pause("keep")
            await self._on_devices("rl_connect", sources)
            await self._resume()

    async def receive(self, version: int) -> None:
        """Takes one stream of all the weights, and aborts what is in progress. A cache that sleeps stays asleep."""
        async with self._turn:
            await self._prepare()
            await self._pause("abort")
            await self._wake(*self._asleep & {"weights"})
            self._has_weights = False
            if errors := [error for error in await self._on_devices("rl_receive") if error]:
                raise ValueError(f"vLLM could not load the weights. {errors[0]}")
            await self._clear_caches()
            self._version, self._has_weights = version, True
            await self._resume()

    async def _clear_caches(self) -> None:
        """What they hold was computed by the old weights."""
        await self._alive(self._engine.reset_encoder_cache())
        if not await self._alive(self._engine.reset_prefix_cache()):
            raise RuntimeError("vLLM could not clear its prefix cache.")

    async def _generate(self, request: Request) -> Generation:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        asked = request.params
        check_vllm_temperature(asked.temperature, "temperature")
        check_routes(request, self.plan.serving.routes)
        last = max(len(request.prompt_ids) + len(request.history) - 1, 0)
        params = SamplingParams(
            max_tokens=asked.max_new_tokens,
            temperature=asked.temperature,
            top_p=asked.top_p,
            top_k=asked.top_k,
            min_p=asked.min_p,
            seed=request.seed % 2**63,
            stop_token_ids=[*self._stop_ids, *asked.stop_ids],
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            routed_experts_prompt_start=request.routes_from if asked.routes else last,
            output_kind=RequestOutputKind.CUMULATIVE if asked.stop or request.on_ids else RequestOutputKind.FINAL_ONLY,
        )
        checked, reported_at = 0, 0.0

        def has_stop(result: Any) -> bool:
            """Also reports the new ids, once they are known to complete no stop string."""
            nonlocal checked, reported_at
            ids = result.outputs[0].token_ids
            report_is_due = request.on_ids and time.monotonic() - reported_at >= REPORT_SECONDS
            if len(ids) < checked + _TOKENS_BETWEEN_LOOKS and not report_is_due:
                return False
            start, checked = checked, len(ids)
            if asked.stop and kept_length(self._tokenizer, request, ids, start) is not None:
                return True
            if request.on_ids:
                reported_at = time.monotonic()
                request.on_ids(start, list(ids[start:]))
            return False

        result, version = await self._run([*request.prompt_ids, *request.history], params, request.media, has_stop)
        (output,) = result.outputs
        ids, reason = np.asarray(output.token_ids, np.int64), output.finish_reason
        if asked.stop and (length := kept_length(self._tokenizer, request, ids)) is not None:
            ids, reason = ids[:length], "stop"
        logprobs = np.asarray(output.logprobs.logprobs[: len(ids)], np.float32)
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("The model's logits are not finite. Its weights may have diverged.")
        routes = routes_of(request, len(ids), output.routed_experts, self._expert_layers)
        return Generation(ids, logprobs, reason, [(0, version)], routes)

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        """Only stop strings need it."""
        return load_tokenizer(self._model)

    async def _classify(self, ids: list[int]) -> list[float]:
        from vllm.pooling_params import PoolingParams

        result, _ = await self._run(list(ids), PoolingParams(task="classify", use_activation=False))
        return list(result.outputs.data.tolist())

    async def _run(
        self, ids: list[int], params: Any, media: Media | None = None, enough: Callable[[Any], bool] | None = None
    ) -> tuple[Any, int]:
        """The request's last output, and the version of the weights. It ends early once an output is `enough`."""
        from rl_rollout.vllm.media import engine_input

        if media and self._vision is None:
            raise ValueError(f"A prompt has pictures, which {self._model.path} can't take.")
        prompt = engine_input(ids, media, self._vision) if media else {"type": "token", "prompt_token_ids": ids}
        name = str(next(self._numbers))
        try:
            async with self._turn:
                if self._asleep or not self._has_weights:
                    raise RuntimeError(f"The replica {'is asleep' if self._asleep else 'has no weights'}.")
                await self._prepare()
                version = self._version
                self._running.add(name)
                results = await self._engine.add_request(name, prompt, params)
            while not (result := await results.get()).finished:
                if enough and enough(result):
                    await self._engine.abort(name)  # This gives the last output, which alone has the routes.
            return result, version
        except asyncio.CancelledError:
            await self._engine.abort(name)
            raise
        finally:
            self._running.discard(name)

    async def _prepare(self) -> None:
        # The constructor can't, since the engine's calls need the event loop.
        if not self._prepared:
            model = self._model
            await self._on_devices("rl_prepare", model.path, model.trust_remote_code, model.revision)
            self._prepared = True

    async def _pause(self, mode: str) -> None:
        if not self._asleep:
            await self._alive(self._engine.pause_generation(mode=mode, clear_cache=False))

    async def _resume(self) -> None:
        if not self._asleep:
            await self._alive(self._engine.resume_generation())

    async def _wake(self, *parts: str) -> None:
        """The engine resumes by itself once nothing sleeps."""
        if parts:
            await self._alive(self._engine.wake_up(list(parts)))
            self._asleep.difference_update(parts)

    async def _on_devices(self, method: str, *arguments: Any) -> list[Any]:
        # The public `collective_rpc` drops the results of all data-parallel engines but the first.
        call = self._engine.engine_core.call_utility_all_async("collective_rpc", method, None, arguments, None)
        return [result for engine in await self._alive(call) for result in engine]

    async def _alive(self, call: Awaitable[Any]) -> Any:
        """A call to an engine that dies would never return."""
        task = asyncio.ensure_future(call)
        try:
            while not task.done():
                await self.check_health()
                await asyncio.wait([task], timeout=0.25)
            return task.result()
        finally:
            task.cancel()
