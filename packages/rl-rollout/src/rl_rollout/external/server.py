"""A server that the user runs, as a replica: `vllm serve`, or for sampling alone any OpenAI-compatible one."""

import asyncio
import contextlib
import math
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import SAMPLERS, ConfigError, ModelConfig, RolloutConfig
from rl_controller.models import adapter_settings, is_dequantized, load_info
from rl_controller.replicas import ReplicaDown
from rl_rollout.base import Generation, Request, SamplingParams
from rl_rollout.contract import SamplerServer
from rl_rollout.external.connection import Connection, Refused
from rl_rollout.stops import kept_length

_MOST_REQUESTS = 256
_TOKENS, _COMPLETIONS = "/inference/v1/generate", "/v1/completions"
_RUNS_LABEL = re.compile(r"\d+-[0-9a-f]{32}")
"""What `load` calls a version of the weights."""
_MOST_STOPS = 4
"""In OpenAI's API."""
_SAMPLE = "The 12 quick foxes, they jump.\n"


class ExternalServer(SamplerServer):
    """The `external` backend. It examines the server first, and refuses one that can't do what is asked."""

    capabilities = SAMPLERS["external"]

    exact_ids: bool
    """Whether the ids are those that were sampled. Otherwise they are the text's, and the log-probs are NaN."""

    def __init__(
        self, url: str, config: RolloutConfig, model: ModelConfig, tokenizer: PreTrainedTokenizerBase, *, updates: bool
    ) -> None:
        if updates and (adapter_settings(model) or is_dequantized(model)):
            raise ConfigError(
                f"rollout.backend=external can't train {model.path}, an adapter or a quantized model: a server would "
                "hold other weights than the actor, or couldn't take the actor's. Use rollout.backend=vllm or local."
            )
        self._config, self._tokenizer, self._updates, self._info = config, tokenizer, updates, load_info(model)
        self.url, self._http = url, Connection(url, config)
        self._places = asyncio.Semaphore(_MOST_REQUESTS)
        self._version, self._label = 0, ""
        try:
            self._examine(str(model.path))
        except (ReplicaDown, Refused) as error:
            raise ConfigError(
                f"rollout.urls: {error} Check the address and rollout.api_key_env, and that the server has started."
            ) from None

    async def serve(self, request: Request) -> Generation:
        if request.media:
            raise ValueError("A prompt has pictures, and rollout.backend=external takes only text.")
        ids, params, aborts = [*request.prompt_ids, *request.history], request.params, self._http.aborts
        room = min(params.max_new_tokens, (self._context or math.inf) - len(ids))
        if not ids or room < 1:
            raise ValueError(f"A prompt has {len(ids)} tokens. It needs 1 or more, and room in {self.url}'s context.")
        version, label, body = self._version, self._label, self._body(ids, params, int(room), request.seed)
        async with self._places:
            reply = await self._http.post(self._route, body, aborts)
        if reply is None:
            return Generation([], [], "abort", [(0, version)])
        with self._http.reading():
            choice = reply["choices"][0]
            ids, logprobs = self._ids(choice), _logprobs(choice)
        if label and ids and {span["version"] for span in choice.get("weight_versions") or ()} != {label}:
            raise ReplicaDown(f"{self.url} has lost the run's weights: it was restarted, or another run uses it.")
        self._refuse_trained(span["version"] for span in choice.get("weight_versions") or ())
        if not (self.exact_ids and self._fits(params) and len(logprobs) == len(ids)):
            logprobs = [math.nan] * len(ids)
        reason = choice.get("finish_reason")
        if reason == "abort" and aborts == self._http.aborts:
            raise ReplicaDown(f"{self.url} has aborted a request.")
        if params.stop and (length := kept_length(self._tokenizer, request, ids)) is not None:
            ids, logprobs, reason = ids[:length], logprobs[:length], "stop"
        return Generation(ids, logprobs, reason if reason in ("length", "abort") else "stop", [(0, version)])

    async def abort(self) -> None:
        self._http.aborts += 1
        if self._updates:
            # Unlike /abort_requests, this reaches the requests of all the server's front ends.
            await self._http.post("/pause?mode=abort&clear_cache=false")
            await self._http.post("/resume")
        else:
            self._http.cancel_all()

    async def check(self) -> None:
        await asyncio.to_thread(self._http.ask, self._health)

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self._config.timeout_seconds
        while True:
            try:
                self._http.ask(self._health)
                if self._updates:
                    self._http.ask("/resume", {})
                return
            except (ReplicaDown, Refused) as error:
                if time.monotonic() > deadline:
                    raise ReplicaDown(f"{error} It didn't come back within rollout.timeout_seconds.") from None
            time.sleep(min(1, self._config.timeout_seconds / 4))

    async def load(self, folder: Path, version: int) -> None:
        self._http.aborts += 1
        # On a GPU a reload may borrow the cache's memory, but only after a pause that cleared the cache.
        await self._http.post("/pause?mode=abort&clear_cache=true")
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
        try:
            await self._http.post("/collective_rpc", reload, final=(500,))
        except Refused as error:
            raise ConfigError(
                f"rollout.urls: the weights in {folder.resolve()} weren't loaded. The server must see that folder "
                f"under the same path, and serve the same architecture. Restart it before the next run. {error}"
            ) from None
        await self._http.post("/reset_encoder_cache")
        label = f"{version}-{uuid.uuid4().hex}"
        for route, body in (("/reset_prefix_cache", {}), ("/update_weight_version", {"new_version": label})):
            if (await self._http.post(route, body)).get("success") is not True:
                raise ReplicaDown(f"{self.url} reports that {route} failed.")
        self._version, self._label = version, label
        self._http.aborts += 1
        await self._http.post("/resume")

    def _examine(self, path: str) -> None:
        with self._http.reading():
            cards = self._http.ask("/v1/models")["data"]
            names = [card["id"] for card in cards]
        own = {path.rstrip("/"), str(Path(path).resolve())}
        card = next((card for card in cards if own & {str(card.get(k)).rstrip("/") for k in ("id", "root")}), None)
        if card is None:
            raise ConfigError(
                f"rollout.urls: {self.url} serves {', '.join(names) or 'nothing'}, not model.path={path}. "
                f"If that is the same model, start the server with --served-model-name {path}."
            )
        self._name, self._health = card["id"], "/v1/models"
        self._context = min(filter(None, (card.get("max_model_len"), self._info.context_length)), default=None)
        with contextlib.suppress(Refused):
            self._http.ask("/health")
            self._health = "/health"
        with contextlib.suppress(Refused, KeyError):
            theirs = self._http.ask("/tokenize", {"model": self._name, "prompt": _SAMPLE, "add_special_tokens": False})
            if theirs["tokens"] not in ([], self._tokenizer.encode(_SAMPLE, add_special_tokens=False)):
                raise ConfigError(f"rollout.urls: {self.url} has another vocabulary than {path}. Serve that model.")
        with contextlib.suppress(Refused, KeyError):
            self._refuse_trained([self._http.ask("/weight_info")["weight_version"]])
        try:
            if self._updates:
                self._http.ask("/resume", {})
            self._find_route()
        except Refused as error:
            needs = "weight updates, or has a smaller vocabulary" if self._updates else "completions"
            raise ConfigError(
                f"rollout.urls: the server lacks the routes for {needs}. "
                f"Start it as `VLLM_SERVER_DEV_MODE=1 vllm serve {path}`. {error}"
            ) from None
        params = SamplingParams.of(self._config)
        for name in ("top_k", "min_p"):
            if (value := getattr(params, name)) and not self.exact_ids:
                raise ConfigError(f"rollout.{name}={value} can't be sent to {self.url}, as OpenAI's API lacks it.")
        if self._updates and not self._fits(params):
            raise ConfigError(
                f"rollout.urls: the log-probs of {self.url} aren't those that training needs. Without "
                "rollout.top_p, rollout.top_k and rollout.min_p, start it with --logprobs-mode processed_logprobs. "
                "With one of them, use rollout.temperature=1 and --logprobs-mode raw_logprobs, or rollout.backend=vllm."
            )

    def _refuse_trained(self, versions: Iterable[Any]) -> None:
        """A server that we only sample from must hold the weights that it was started with."""
        if not self._updates and any(_RUNS_LABEL.fullmatch(str(version)) for version in versions):
            raise ConfigError(
                f"rollout.urls: {self.url} holds weights that a training run sent to it, not those of model.path. "
                "Restart the server."
            )

    def _find_route(self) -> None:
        """Takes the best way of asking that works, and learns what the server's log-probs mean."""
        ways = [(_TOKENS, True), (_COMPLETIONS, True), (_COMPLETIONS, False)][: 1 if self._updates else None]
        last = self._info.vocab_size - 1
        for self._route, self._sends_ids in ways:
            prompts = [[last], [last // 2], [last // 3]] if self._sends_ids else [self._tokenizer.encode(_SAMPLE)]
            bodies = [self._body(ids, SamplingParams(top_k=1), 1, 0) for ids in prompts]
            try:
                with self._http.reading():
                    choices = [self._http.ask(self._route, body)["choices"][0] for body in bodies]
                break
            except Refused:
                if (self._route, self._sends_ids) == ways[-1]:
                    raise
        self._refuse_trained(span["version"] for choice in choices for span in choice.get("weight_versions") or ())
        self.exact_ids = all(choice.get("token_ids") for choice in choices)
        # After top-k the only token left is certain, unless it has a tie. Before, it is at least as likely as any.
        best = max((value for choice in choices for value in _logprobs(choice)), default=math.nan)
        self._processed, self._raw = best == 0, -math.log(last + 1) <= best < 0

    def _fits(self, params: SamplingParams) -> bool:
        """Whether the server's log-probs are at the temperature, and before top-p, top-k and min-p."""
        unfiltered = params.temperature == 0 or (params.top_p == 1 and not params.top_k and not params.min_p)
        return (self._processed and unfiltered) or (self._raw and params.temperature in (0, 1))

    def _body(self, ids: list[int], params: SamplingParams, room: int, seed: int) -> dict[str, Any]:
        common = {"max_tokens": room, "temperature": params.temperature, "top_p": params.top_p, "seed": seed % 2**63}
        if not self._sends_ids:
            # The server adds its own.
            text = str(self._tokenizer.decode(ids)).removeprefix(self._tokenizer.bos_token or "")
            # A server leaves a stop string out of its text, so `serve` looks for those. The end of a turn can go.
            ends = sorted({*params.stop_ids} - self._info.stop_ids - {self._tokenizer.eos_token_id})[:_MOST_STOPS]
            stop = {"stop": [self._tokenizer.decode([end]) for end in ends]} if ends else {}
            return {"model": self._name, "prompt": text, **common, **stop}
        # All that a server would take from the model's generation config.
        common |= {"top_k": params.top_k or -1, "min_p": params.min_p, "repetition_penalty": 1}
        common |= {"presence_penalty": 0, "frequency_penalty": 0, "logprobs": 0}
        stops: dict[str, Any] = {"stop_token_ids": sorted({*self._info.stop_ids, *params.stop_ids})}
        if params.stop:
            # These only save the server's time: `serve` makes the cut.
            stops |= {"stop": list(params.stop), "skip_special_tokens": False, "spaces_between_special_tokens": False}
        if self._route == _COMPLETIONS:
            return {"model": self._name, "prompt": ids, "return_token_ids": True, **common, **stops}
        own = common | stops | {"ignore_eos": True, "detokenize": bool(params.stop)}
        return {"model": self._name, "token_ids": ids, "sampling_params": own}

    def _ids(self, choice: dict[str, Any]) -> list[int]:
        if self.exact_ids:
            return list(choice["token_ids"])
        ids, end = self._tokenizer.encode(choice["text"], add_special_tokens=False), self._tokenizer.eos_token_id
        return [*ids, end] if end is not None and (not ids or choice.get("finish_reason") != "length") else ids


def _logprobs(choice: dict[str, Any]) -> list[float]:
    given = choice.get("logprobs") or {}
    return list(given.get("token_logprobs") or [entry["logprob"] for entry in given.get("content") or ()])
