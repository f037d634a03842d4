"""`ExternalServer` against small servers that misbehave, or that offer only OpenAI's API."""

import asyncio
import contextlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny
from new_weights import changed
from rl_config import ConfigError, ModelConfig, RolloutConfig
from rl_config.support import retries
from rl_controller.replicas.replica_set import ReplicaDown
from rl_rollout import Request, SamplerRegistry, SamplingParams
from rl_rollout.external.server import ExternalServer

TOKENS, COMPLETIONS = "/inference/v1/generate", "/v1/completions"
REQUEST = Request([tiny.BOS, 3, 4], SamplingParams(max_new_tokens=5), seed=7, history=[5])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        route = self.path.partition("?")[0]
        self.server.paths.append(self.path)
        self.server.seen.append((route, body, self.headers.get("Authorization")))
        answer = self.server.routes.get(route, 404)
        answer = answer(body) if callable(answer) else answer
        status, answer = (answer, {"error": str(self.headers)}) if isinstance(answer, int) else (200, answer)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """It lists the model. A test adds routes: an answer, a status, or a function of the body that gives either."""
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.seen = {"/v1/models": {"data": [{"id": tiny.model_path()}]}}, []
        server.paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def add_updates(server, best=0.0):
    """`best` is the log-prob of the one token that top-k leaves."""

    def generate(body):
        logprobs = {"content": [{"logprob": best if body["sampling_params"]["top_k"] == 1 else -1.5}]}
        return {"choices": [{"token_ids": [9], "logprobs": logprobs, "weight_versions": [{"version": server.label}]}]}

    def label(body):
        server.label = body["new_version"]
        return {"success": True}

    server.label = "default"
    server.routes |= dict.fromkeys(("/pause", "/resume", "/collective_rpc", "/reset_encoder_cache"), "ok")
    server.routes |= {TOKENS: generate, "/update_weight_version": label, "/reset_prefix_cache": {"success": True}}


def client(url, updates=False, **settings):
    model = ModelConfig(path=tiny.model_path())
    return ExternalServer(url, RolloutConfig(**settings), model, tiny.tokenizer(), updates=updates)


def test_a_server_that_is_unreachable_or_unfit_is_named(server):
    for routes, message in [
        ({}, "lacks the routes for weight updates.*VLLM_SERVER_DEV_MODE=1"),
        ({"/tokenize": {"tokens": [1, 2]}}, "another vocabulary"),
        ({"/v1/models": {"data": [{"id": "other"}]}}, "serves other, not model.path.*--served-model-name"),
        ({"/v1/models": "hello"}, "OpenAI-compatible"),
    ]:
        server.routes |= routes
        with pytest.raises(ConfigError, match=message) as caught:
            client(server.url, updates=True)
        assert server.url in str(caught.value)
    server.shutdown()
    server.server_close()
    with pytest.raises(ConfigError, match=f"{server.url} can't be reached"):
        client(server.url)
    with pytest.raises(ConfigError, match="must be an address"):
        client("127.0.0.1:8000")


@pytest.mark.parametrize(
    ("best", "fit", "unfit"),
    [
        (0.0, {"temperature": 0.6}, {"top_p": 0.9}),
        (0.0, None, {"min_p": 0.1}),
        (-1.0, {"top_k": 5}, {"temperature": 0.6}),
        (7.0, None, {}),
    ],
)
def test_log_probs_that_the_trainer_would_not_compute_are_refused(server, best, fit, unfit):
    add_updates(server, best)
    if fit:
        client(server.url, updates=True, **fit)
    with pytest.raises(ConfigError, match="--logprobs-mode"):
        client(server.url, updates=True, **unfit)
    sample = asyncio.run(client(server.url, **unfit).serve(Request([3], SamplingParams(**unfit))))
    assert sample.ids == [9]
    assert math.isnan(*sample.logprobs)


def test_the_key_is_sent_and_never_shown_and_loopback_takes_no_proxy(server, monkeypatch):
    with pytest.raises(ConfigError, match="RL_TEST_KEY"):
        client(server.url, api_key_env="RL_TEST_KEY")
    monkeypatch.setenv("RL_TEST_KEY", "sesame")
    monkeypatch.setenv("HTTP_PROXY", server.url)
    server.routes["/v1/models"] = 401
    with pytest.raises(ConfigError, match="401") as caught:
        client(f"{server.url}/v1/", api_key_env="RL_TEST_KEY")
    assert server.seen == [("/v1/models", None, "Bearer sesame")]
    assert "sesame" not in str(caught.value)


def test_retries_are_bounded_and_a_bad_request_gets_none(server):
    add_updates(server)
    replica, generate = client(server.url), server.routes[TOKENS]

    async def main():
        for statuses, error in [([503, 429, 500], None), ([503] * 4, ReplicaDown), ([400], ValueError)]:
            server.routes[TOKENS] = lambda body, left=statuses: left.pop() if left else generate(body)
            with pytest.raises(error, match=server.url) if error else contextlib.nullcontext():
                assert (await replica.serve(REQUEST)).logprobs == [-1.5]
            assert not statuses

    asyncio.run(main())


def test_a_stuck_server_is_down_and_its_requests_can_be_aborted(server):
    add_updates(server)
    replica, never = client(server.url), threading.Event()
    server.routes[TOKENS] = lambda _: never.wait(60)

    async def main():
        waiting = asyncio.create_task(replica.serve(REQUEST))
        await asyncio.sleep(0.02)
        await replica.abort()
        assert (await waiting).finish_reason == "abort"
        replica._config.timeout_seconds = 0.1
        with pytest.raises(ReplicaDown, match="answered nothing"):
            await replica.serve(REQUEST)

    asyncio.run(main())
    never.set()
    replica._config.timeout_seconds = 5
    replica.wait_until_up()
    replica._config.timeout_seconds, server.routes["/v1/models"] = 0.1, 503
    with pytest.raises(ReplicaDown, match="didn't come back"):
        replica.wait_until_up()


def test_each_step_of_a_load_is_checked_and_a_restart_is_noticed(server, tmp_path):
    add_updates(server)
    replica = client(server.url, updates=True)

    async def main():
        server.paths.clear()
        await replica.load(tmp_path, 3)
        # vLLM lends the cache's memory to a reload only after a pause that cleared it.
        assert server.paths[:2] == ["/pause?mode=abort&clear_cache=true", "/collective_rpc"]
        assert (await replica.serve(REQUEST)).versions == [(0, 3)]
        server.label = "default"
        with pytest.raises(ReplicaDown, match="lost the run's weights"):
            await replica.serve(REQUEST)
        server.routes["/reset_prefix_cache"] = {"success": False}
        with pytest.raises(ReplicaDown, match="/reset_prefix_cache failed"):
            await replica.load(tmp_path, 4)
        server.routes["/collective_rpc"] = 500
        with pytest.raises(ConfigError, match=f"{tmp_path}.*must see that folder"):
            await replica.load(tmp_path, 4)

    asyncio.run(main())


def test_opened_from_a_config_it_takes_weights_only_with_a_folder_for_them(server, tmp_path):
    add_updates(server)
    model, config = ModelConfig(path=tiny.model_path()), RolloutConfig(backend="external", urls=[server.url])
    new, loaded = changed(model.path, 1), []
    server.routes["/collective_rpc"] = lambda body: loaded.append(read(body["kwargs"]["weights_path"])) or {}

    def read(folder):
        return {name: weight.tolist() for name, weight in tiny.reference(folder).named_parameters()}

    async def main():
        async with SamplerRegistry.open(model, config) as sampler:
            assert (await sampler.generate(REQUEST)).ids == [9]
            with pytest.raises(ConfigError, match="weights_folder="):
                await sampler.load_weights(new.named_parameters(), 1)
        async with SamplerRegistry.open(model, config, weights_folder=tmp_path) as sampler:
            await sampler.load_weights(new.named_parameters(), 1)
            assert (await sampler.generate(REQUEST)).versions == [(0, 1)]
            server.routes["/collective_rpc"] = 500
            with pytest.raises(ConfigError, match="must see that folder"):
                await sampler.load_weights(new.named_parameters(), 2)
            with pytest.raises(ReplicaDown, match="A load of weights failed"):
                await sampler.generate(REQUEST)

    asyncio.run(main())
    assert loaded == [read(model.path), {name: weight.tolist() for name, weight in new.named_parameters()}]
    assert not list(tmp_path.iterdir())


def test_a_plain_openai_server_gives_text_that_is_tokenised_again(server):
    def complete(body):
        if body.keys() - {"model", "prompt", "max_tokens", "temperature", "top_p", "seed"}:
            return 400
        return {"choices": [{"text": "ab", "finish_reason": "stop", "logprobs": None}]}

    server.routes[COMPLETIONS] = complete
    replica = client(server.url)
    sample = asyncio.run(replica.serve(REQUEST))
    assert (replica.exact_ids, sample.ids, sample.finish_reason) == (False, [3, 4, tiny.EOS], "stop")
    assert [math.isnan(value) for value in sample.logprobs] == [True] * 3
    assert server.seen[-1][1]["prompt"] == "abc"
    with pytest.raises(ConfigError, match=r"rollout\.top_k=5"):
        client(server.url, top_k=5)


def test_a_server_that_holds_a_runs_weights_is_refused_for_sampling_alone(server, tmp_path):
    add_updates(server)
    sampling = client(server.url)
    asyncio.run(client(server.url, updates=True).load(tmp_path, 3))
    with pytest.raises(ConfigError, match="weights that a training run sent"):
        asyncio.run(sampling.serve(REQUEST))
    with pytest.raises(ConfigError, match="weights that a training run sent"):
        client(server.url)
    client(server.url, updates=True)


def test_a_sample_is_cut_at_its_stop_string_whatever_the_server_does(server):
    add_updates(server, best=-1.0)
    replica, ids = client(server.url, min_p=0.1), tiny.tokenizer().encode("xabyab")
    choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * 6}, "finish_reason": "length"}
    server.routes[TOKENS] = {"choices": [choice]}
    sample = asyncio.run(replica.serve(Request([3], SamplingParams(stop=("ab",), min_p=0.1))))
    assert (sample.ids, sample.logprobs, sample.finish_reason) == (ids[:3], [-1.0] * 3, "stop")
    assert server.seen[-1][1]["sampling_params"].items() >= {"min_p": 0.1, "stop": ["ab"]}.items()
