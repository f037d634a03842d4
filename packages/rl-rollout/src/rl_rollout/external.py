"""A server that the user runs, as a replica: `vllm serve`, or for sampling alone any OpenAI-compatible one."""

import asyncio
import contextlib
import ipaddress
import math
import os
import textwrap
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, ModelConfig, RolloutConfig
from rl_controller.models import load_info
from rl_controller.replicas import ReplicaDown
from rl_rollout.base import Generation, Request, SamplingParams

_PAUSES = (0.25, 1.0, 4.0)
"""Before each further try, in seconds."""
_BUSY = (408, 429, 500, 502, 503, 504)
_MOST_REQUESTS = 256
_QUICK_SECONDS = 10
_TOKENS, _COMPLETIONS = "/inference/v1/generate", "/v1/completions"
_SAMPLE = "The 12 quick foxes, they jump.\n"


class _Refused(ValueError):
    """The server is there, and won't do this."""


class ExternalServer:
    """With `updates` the server is ours alone, and `load` must come first: it may hold another run's weights."""

    exact_ids: bool
    """Whether the ids are those that were sampled. Otherwise they are the text's, and the log-probs are NaN."""

    def __init__(
        self, url: str, config: RolloutConfig, model: ModelConfig, tokenizer: PreTrainedTokenizerBase, *, updates: bool
    ) -> None:
        self._config, self._tokenizer, self._updates, self._info = config, tokenizer, updates, load_info(model)
        self._key = os.environ.get(config.api_key_env or "", "").strip()
        if config.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"rollout.api_key_env: the environment variable {config.api_key_env} holds no key.")
        address = _parse(url)
        self.url = str(address.copy_with(userinfo=b""))
        self._options: dict[str, Any] = {
            "base_url": str(address).rstrip("/").removesuffix("/v1"),
            "headers": {"Authorization": f"Bearer {self._key}"} if self._key else {},
            "trust_env": not _is_loopback(address.host),
            "verify": httpx.create_ssl_context() if address.scheme == "https" else False,
            # httpx takes time for each idle connection at each request.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
        }
        self._client, self._places = httpx.AsyncClient(**self._options), asyncio.Semaphore(_MOST_REQUESTS)
        self._version, self._label, self._moved_at = 0, "", 0.0
        self._aborts, self._calls = 0, set[asyncio.Task[Any]]()
        try:
            self._examine(str(model.path))
        except (ReplicaDown, _Refused) as error:
            raise ConfigError(
                f"rollout.urls: {error} Check the address and rollout.api_key_env, and that the server has started."
            ) from None

    async def serve(self, request: Request) -> Generation:
        if request.media:
            raise ValueError("A prompt has pictures, and rollout.backend=external takes only text.")
        ids, params, aborts = [*request.prompt_ids, *request.history], request.params, self._aborts
        room = min(params.max_new_tokens, (self._context or math.inf) - len(ids))
        if not ids or room < 1:
            raise ValueError(f"A prompt has {len(ids)} tokens. It needs 1 or more, and room in {self.url}'s context.")
        version, label, body = self._version, self._label, self._body(ids, params, int(room), request.seed)
        async with self._places:
            reply = await self._post(self._route, body, aborts)
        if reply is None:
            return Generation([], [], "abort", [(0, version)])
        with self._reading():
            choice = reply["choices"][0]
            ids, logprobs = self._ids(choice), _logprobs(choice)
        if label and ids and {span["version"] for span in choice.get("weight_versions") or ()} != {label}:
            raise ReplicaDown(f"{self.url} has lost the run's weights: it was restarted, or another run uses it.")
        if not (self.exact_ids and self._fits(params) and len(logprobs) == len(ids)):
            logprobs = [math.nan] * len(ids)
        reason = choice.get("finish_reason")
        if reason == "abort" and aborts == self._aborts:
            raise ReplicaDown(f"{self.url} has aborted a request.")
        return Generation(ids, logprobs, reason if reason in ("length", "abort") else "stop", [(0, version)])

    async def abort(self) -> None:
        self._aborts += 1
        if self._updates:
            # Unlike /abort_requests, this reaches the requests of all the server's front ends.
            await self._post("/pause?mode=abort&clear_cache=false")
            await self._post("/resume")
        else:
            for call in self._calls:
                call.cancel()

    async def check(self) -> None:
        await asyncio.to_thread(self._ask, self._health)

    def close(self) -> None:
        """The server goes on, and no connection outlives its request."""

    def wait_until_up(self) -> None:
        """Gives the user's supervisor `rollout.timeout_seconds` to bring the server back."""
        deadline = time.monotonic() + self._config.timeout_seconds
        while True:
            try:
                self._ask(self._health)
                if self._updates:
                    self._ask("/resume", {})
                return
            except (ReplicaDown, _Refused) as error:
                if time.monotonic() > deadline:
                    raise ReplicaDown(f"{error} It didn't come back within rollout.timeout_seconds.") from None
            time.sleep(min(1, self._config.timeout_seconds / 4))

    async def load(self, folder: Path, version: int) -> None:
        """From a Hugging Face folder, which the server must see under the same path."""
        self._aborts += 1
        await self._post("/pause?mode=abort&clear_cache=false")
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
        try:
            await self._post("/collective_rpc", reload, final=(500,))
        except _Refused as error:
            raise ConfigError(
                f"rollout.urls: the weights in {folder.resolve()} weren't loaded. The server must see that folder "
                f"under the same path, and serve the same architecture. Restart it before the next run. {error}"
            ) from None
        await self._post("/reset_encoder_cache")
        label = f"{version}-{uuid.uuid4().hex}"
        for route, body in (("/reset_prefix_cache", {}), ("/update_weight_version", {"new_version": label})):
            if (await self._post(route, body)).get("success") is not True:
                raise ReplicaDown(f"{self.url} reports that {route} failed.")
        self._version, self._label, self._aborts = version, label, self._aborts + 1
        await self._post("/resume")

    def _examine(self, path: str) -> None:
        with self._reading():
            cards = self._ask("/v1/models")["data"]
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
        with contextlib.suppress(_Refused):
            self._ask("/health")
            self._health = "/health"
        with contextlib.suppress(_Refused, KeyError):
            theirs = self._ask("/tokenize", {"model": self._name, "prompt": _SAMPLE, "add_special_tokens": False})
            if theirs["tokens"] not in ([], self._tokenizer.encode(_SAMPLE, add_special_tokens=False)):
                raise ConfigError(f"rollout.urls: {self.url} has another vocabulary than {path}. Serve that model.")
        try:
            if self._updates:
                self._ask("/resume", {})
            self._find_route()
        except _Refused as error:
            needs = "weight updates, or has a smaller vocabulary" if self._updates else "completions"
            raise ConfigError(
                f"rollout.urls: the server lacks the routes for {needs}. "
                f"Start it as `VLLM_SERVER_DEV_MODE=1 vllm serve {path}`. {error}"
            ) from None
        params = SamplingParams.of(self._config)
        if params.top_k and not self.exact_ids:
            raise ConfigError(f"rollout.top_k={params.top_k} can't be sent to {self.url}, as OpenAI's API lacks it.")
        if self._updates and not self._fits(params):
            raise ConfigError(
                f"rollout.urls: the log-probs of {self.url} aren't those that training needs. Without rollout.top_p "
                "and rollout.top_k, start it with --logprobs-mode processed_logprobs. With either, use "
                "rollout.temperature=1 and --logprobs-mode raw_logprobs, or rollout.backend=vllm."
            )

    def _find_route(self) -> None:
        """Takes the best way of asking that works, and learns what the server's log-probs mean."""
        ways = [(_TOKENS, True), (_COMPLETIONS, True), (_COMPLETIONS, False)][: 1 if self._updates else None]
        last = self._info.vocab_size - 1
        for self._route, self._sends_ids in ways:
            prompts = [[last], [last // 2], [last // 3]] if self._sends_ids else [self._tokenizer.encode(_SAMPLE)]
            bodies = [self._body(ids, SamplingParams(top_k=1), 1, 0) for ids in prompts]
            try:
                with self._reading():
                    choices = [self._ask(self._route, body)["choices"][0] for body in bodies]
                break
            except _Refused:
                if (self._route, self._sends_ids) == ways[-1]:
                    raise
        self.exact_ids = all(choice.get("token_ids") for choice in choices)
        # After top-k the only token left is certain, unless it has a tie. Before, it is at least as likely as any.
        best = max((value for choice in choices for value in _logprobs(choice)), default=math.nan)
        self._processed, self._raw = best == 0, -math.log(last + 1) <= best < 0

    def _fits(self, params: SamplingParams) -> bool:
        """Whether the server's log-probs are at the temperature, and before top-p and top-k."""
        unfiltered = params.temperature == 0 or (params.top_p == 1 and not params.top_k)
        return (self._processed and unfiltered) or (self._raw and params.temperature in (0, 1))

    def _body(self, ids: list[int], params: SamplingParams, room: int, seed: int) -> dict[str, Any]:
        common = {"max_tokens": room, "temperature": params.temperature, "top_p": params.top_p, "seed": seed % 2**63}
        if not self._sends_ids:
            # The server adds its own.
            text = str(self._tokenizer.decode(ids)).removeprefix(self._tokenizer.bos_token or "")
            return {"model": self._name, "prompt": text, **common}
        # All that a server would take from the model's generation config.
        common |= {"top_k": params.top_k or -1, "min_p": 0, "repetition_penalty": 1}
        common |= {"presence_penalty": 0, "frequency_penalty": 0, "logprobs": 0}
        stops: dict[str, Any] = {"stop_token_ids": sorted({*self._info.stop_ids, *params.stop_ids})}
        if self._route == _COMPLETIONS:
            return {"model": self._name, "prompt": ids, "return_token_ids": True, **common, **stops}
        own = common | stops | {"ignore_eos": True, "detokenize": False}
        return {"model": self._name, "token_ids": ids, "sampling_params": own}

    def _ids(self, choice: dict[str, Any]) -> list[int]:
        if self.exact_ids:
            return list(choice["token_ids"])
        ids, end = self._tokenizer.encode(choice["text"], add_special_tokens=False), self._tokenizer.eos_token_id
        return [*ids, end] if end is not None and (not ids or choice.get("finish_reason") != "length") else ids

    def _ask(self, route: str, body: Any = None) -> Any:
        """Once, and blocking."""
        seconds = min(self._config.timeout_seconds, _QUICK_SECONDS if body is None else math.inf)
        try:
            with httpx.Client(**self._options, timeout=seconds) as client:
                return self._result(client.request("GET" if body is None else "POST", route, json=body), _BUSY)
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    async def _post(self, route: str, body: Any = None, aborts: int | None = None, final: tuple[int, ...] = ()) -> Any:
        """With retries, unless the status is `final`. None if there have been more than `aborts` aborts."""
        pauses = list(_PAUSES)
        while aborts in (None, self._aborts):
            if not self._calls:
                self._moved_at = time.monotonic()
            call = asyncio.create_task(self._client.post(route, json=body, timeout=httpx.Timeout(None, connect=30)))
            self._calls.add(call)
            try:
                # A request may wait long in the server's queue, as long as others finish.
                while not call.done():
                    if (left := self._moved_at + self._config.timeout_seconds - time.monotonic()) <= 0:
                        limit = f"{self._config.timeout_seconds:g} s (rollout.timeout_seconds)"
                        raise ReplicaDown(f"{self.url} has answered nothing for {limit}.")
                    await asyncio.wait([call], timeout=left)
            finally:
                self._calls.discard(call)
                call.cancel()
            if call.cancelled():
                break
            try:
                result = self._result(call.result(), {*_BUSY} - {*final})
                self._moved_at = time.monotonic()
                return result
            except (httpx.HTTPError, ReplicaDown) as error:
                if not pauses:
                    raise error if isinstance(error, ReplicaDown) else self._unreachable(error) from None
                if aborts in (None, self._aborts):
                    await asyncio.sleep(pauses.pop(0))
        return None

    def _result(self, response: httpx.Response, busy: Any) -> Any:
        if response.is_success:
            with contextlib.suppress(ValueError):
                return response.json()
            return {}
        text = textwrap.shorten(response.text.replace(self._key, "***") if self._key else response.text, 400)
        message = f"{self.url} answers {response.url.path} with {response.status_code}: {text}"
        raise (ReplicaDown if response.status_code in busy else _Refused)(message)

    def _unreachable(self, error: httpx.HTTPError) -> ReplicaDown:
        return ReplicaDown(f"{self.url} can't be reached ({str(error) or type(error).__name__}).")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError):
            raise _Refused(f"{self.url} doesn't answer as an OpenAI-compatible server does.") from None


def _logprobs(choice: dict[str, Any]) -> list[float]:
    given = choice.get("logprobs") or {}
    return list(given.get("token_logprobs") or [entry["logprob"] for entry in given.get("content") or ()])


def _parse(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        if (address := httpx.URL(url)).scheme in ("http", "https") and address.host:
            return address
    raise ConfigError(f"rollout.urls: {url} is no address such as http://127.0.0.1:8000.")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
