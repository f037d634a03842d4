import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl_config import ConfigError, JudgeConfig, RewardConfig, RewardServiceConfig
from rl_config.support import retries
from rl_reward import RewardLoop, Sample, Score

KEY = "sk-0123456789/abcdefghijklmnopqrstuvwxyz"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.seen.append(self)
        self.time = time.monotonic()
        status, result, *headers = self.server.answer(self)
        with suppress(OSError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(result if isinstance(result, bytes) else json.dumps(result).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Gives a loop whose service answers `(status, result, *headers)`, and the list of its requests."""
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setenv("TEST_KEY", f"{KEY}\n")
    with ExitStack() as stack:

        def start(answer, timeout=20, query="", **settings):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.answer, server.seen = answer, []
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
            url = f"http://127.0.0.1:{server.server_port}/v1/{query}"
            service = RewardServiceConfig(url=url, api_key_env="TEST_KEY", **settings)
            config = RewardConfig(services=[service], timeout_seconds=timeout)
            return stack.enter_context(RewardLoop(config)), server.seen

        yield start


@pytest.fixture
def refusing():
    """The address of a port of our own that doesn't listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_sample_is_posted_directly_and_a_number_is_read(serve, score, monkeypatch, refusing):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, refusing)
    monkeypatch.setenv("no_proxy", "")
    loop, seen = serve(lambda request: (200, request.body["completion"].encode()), weight=2, concurrency=1)
    sample = Sample(prompt="Q", completion="0.5", answer="007", row={"level": [1]})
    scores = score(loop, sample, '{"score": 1, "exact": true}', '{"reward": 2}', "NaN", '{"value": 1}', "<html>", "")
    assert scores[:3] == [Score(1), Score(2, {"exact": 1}), Score(4)]
    assert [s.reward for s in scores[3:]] == [None] * 4
    own = {"prompt": "Q", "completion": "0.5", "answer": "007", "row": {"level": [1]}}
    assert seen[0].body == own | {"response": "0.5", "label": "007", "thinking": "", "reply": "0.5", "truncated": False}
    assert seen[0].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("status", "tries", "message"),
    [
        (401, 1, "reward.services.0.api_key_env"),
        (403, 1, "reward.services.0.api_key_env"),
        (404, 1, "check reward.services.0.url"),
        (307, 1, "redirects aren't followed"),
        (400, 1, "Bad key"),
        (429, 3, "last of 3 tries"),
        (503, 3, "last of 3 tries"),
        (200, 1, "not a finite number"),
    ],
)
def test_a_failure_is_retried_only_if_that_can_help_and_never_shows_the_key(serve, score, status, tries, message):
    echo = json.dumps(f"Bad key: {KEY}, or {KEY[:9]}...").replace("/", "\\/").encode()
    loop, seen = serve(lambda _: (status, KEY if status == 200 else echo, ("Location", "/other")), retries=2)
    (result,) = score(loop, "a")
    assert (result.reward, len(seen)) == (None, tries)
    assert message in result.error
    assert not any(piece in result.error for piece in ("012345", "abcdef", "uvwxyz"))


def test_retry_after_holds_back_every_request(serve, score):
    answers = iter([(429, "", ("Retry-After", "0.3")), (200, 1), (200, 1)])
    last = (503, "", ("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT"))
    loop, seen = serve(lambda _: next(answers, last), concurrency=1, timeout=0.25)
    assert score(loop, "a", "b") == [Score(1)] * 2
    assert seen[1].time - seen[0].time >= 0.3
    assert "asked to wait" in score(loop, "a")[0].error


def test_concurrency_is_bounded_across_calls_and_neither_queueing_nor_a_blocked_caller_is_charged(serve, eventually):
    pair, active, most = threading.Barrier(2), set(), []

    def answer(request):
        active.add(request)
        pair.wait(10)
        time.sleep(0.1)
        most.append(len(active))
        active.remove(request)
        return 200, 1

    async def main():
        calls = [asyncio.create_task(loop.score([Sample(prompt="Q", completion="")] * 7)) for _ in range(2)]
        while not seen:
            await asyncio.sleep(0.01)
        eventually(lambda: len(most) == 14)
        return [score for call in calls for score in await call]

    loop, seen = serve(answer, timeout=0.6, concurrency=2, retries=0)
    assert asyncio.run(main()) == [Score(1)] * 14
    assert max(most) == 2


def test_a_silent_server_costs_a_bounded_number_of_tries_and_close_ends_the_wait(serve, score, eventually):
    over = threading.Event()

    def silent(request):
        over.wait(30)
        return 200, 1

    try:
        loop, seen = serve(silent, timeout=0.1, concurrency=2, retries=1)
        assert all("time limit of 0.1 s" in s.error for s in score(loop, *"a" * 40))
        assert len(seen) <= 8
        patient, seen = serve(silent)
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(score, patient, "a")
            eventually(lambda: seen)
            patient.close()
            with pytest.raises(RuntimeError, match="closed"):
                waiting.result()
    finally:
        over.set()


def test_a_chat_judge_finds_its_model_and_an_unreadable_verdict_is_unscored(serve, score):
    def answer(request):
        if request.path == "/v1/models":
            return 200, {"data": [{"id": name} for name in listed]}
        return 200, {"choices": [{"message": request.body["messages"][0], "finish_reason": "stop"}]}

    listed, judge = ["only"], JudgeConfig(prompt="Rating: {reply}", max_new_tokens=9)
    loop, seen = serve(answer, judge=judge, concurrency=1)
    rated, unreadable = score(loop, "4", "it")
    assert (rated, unreadable.reward) == (Score(4), None)
    assert unreadable.error.startswith("Reward `judge` gave no verdict")
    assert seen[1].path == "/v1/chat/completions"
    assert (seen[1].body["model"], seen[1].body["max_tokens"], seen[1].body["temperature"]) == ("only", 9, 0)
    listed.append("other")
    with pytest.raises(ConfigError, match=r"reward\.services\.0\.model.*other"):
        serve(answer, judge=judge)


@pytest.mark.parametrize(
    ("scores", "passed"),
    [
        ({"good": 2, "fair": 1}, {"good": True, "fair": False}),
        ({}, {"0": False, "1": True, "2": None}),
    ],
)
def test_only_a_judges_best_verdict_is_a_pass(serve, score, scores, passed):
    def answer(request):
        return 200, {"choices": [{"message": request.body["messages"][0], "finish_reason": "stop"}]}

    loop, _ = serve(answer, model="m", judge=JudgeConfig(prompt="Verdict: {reply}", scores=scores))
    assert [s.passed for s in score(loop, *passed)] == list(passed.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "can't reach"),
        ({"url": "127.0.0.1:PORT"}, "url must be an address"),
        ({"url": "http://me:hunter2@127.0.0.1:PORT"}, "url holds credentials"),
        ({"url": "http://127.0.0.1:PORT/?api_key=hunter2"}, "url holds credentials"),
        ({"api_key_env": "sk-hunter2"}, "not the key itself"),
        ({"api_key_env": "ABSENT_KEY"}, "ABSENT_KEY, which is empty or not set"),
        ({"api_key_env": "BROKEN_KEY"}, "holds a space"),
        ({"model": "m"}, "model is for a judge"),
    ],
)
def test_a_bad_service_is_refused_at_start_up(refusing, monkeypatch, settings, message):
    monkeypatch.setenv("BROKEN_KEY", "hunter2\nhunter2")
    url = settings.get("url", refusing).replace("PORT", refusing.rpartition(":")[2])
    with pytest.raises(ConfigError, match=rf"reward\.services\.0.*{message}") as caught:
        RewardLoop(RewardConfig(services=[RewardServiceConfig(**settings | {"url": url})]))
    assert "hunter2" not in str(caught.value)


def test_time_in_the_servers_queue_is_no_time_out(serve, score):
    model = threading.Lock()

    def answer(request):
        with model:
            time.sleep(0.2)
        return 200, 1

    loop, seen = serve(answer, timeout=0.6, concurrency=5, retries=0)
    assert score(loop, *"a" * 5) == [Score(1)] * 5
    assert len(seen) == 5


@pytest.mark.parametrize("overload", ["refuses", "stalls"])
def test_fewer_requests_are_sent_to_a_server_that_cannot_take_them_all(serve, score, overload):
    together, over = threading.Barrier(4), threading.Event()

    def answer(request):
        if len(seen) > 4:
            return 200, 1
        together.wait(10)
        over.wait(10 if overload == "stalls" else 0)
        return 429, ""

    loop, seen = serve(answer, timeout=0.5, concurrency=4, retries=int(overload == "refuses"))
    try:
        assert score(loop, *"a" * 6) == [Score(1)] * 6
    finally:
        over.set()


@pytest.mark.parametrize("status", [429, 500, 401])
def test_a_service_that_keeps_refusing_is_named_and_given_up_on(serve, score, caplog, status):
    refusing = True
    loop, seen = serve(lambda _: (status, "quota") if refusing else (200, 1), query="?code=hunter2", concurrency=2)
    scores = score(loop, *"a" * 2000)
    assert all(f"status {status}" in s.error and "hunter2" not in s.error and not s.failed for s in scores)
    assert len(seen) < 1000
    assert status == 401 or f"reward.services.0 got status {status}" in caplog.messages[0]
    assert "hunter2" not in "".join(caplog.messages)
    refusing = False
    assert score(loop, "a") == [Score(1)]


def test_samples_that_a_service_fails_on_cost_no_others(serve, score):
    def answer(request):
        if request.body["completion"] != "!":
            return 200, 1
        time.sleep(0.05)  # Longer than the wait between tries, so that one of these is always ready for its next.
        return 500, ""

    loop, _ = serve(answer, concurrency=1)
    assert [s.reward for s in score(loop, *"!!!" + "a" * 20)] == [None] * 3 + [1] * 20


def test_what_openai_compatible_servers_send(serve, score):
    def said(content, reason="stop", **more):
        return 200, {"choices": [{"message": {"content": content, **more}, "finish_reason": reason}]}

    answers = [
        (400, {"error": {"message": "Unsupported parameter: 'max_tokens' is not supported with this model."}}),
        (400, {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}),
        (200, {"error": {"code": 429, "message": "Slow down"}}),
        said("9", "error"),
        said([{"type": "thinking", "text": "Score: 9"}, {"type": "text", "text": "Score: 3"}]),
        said("Score: 5", "content_filter"),
        said(None, refusal="I won't"),
        said(None, "length", reasoning_content="Score: 9"),
        (200, {"error": {"code": "400", "message": "Too long"}}),
    ]
    loop, seen = serve(lambda _: answers.pop(0), judge=JudgeConfig(prompt="{completion}"), model="m")
    rated, *others = (score(loop, "a")[0] for _ in range(5))
    assert rated == Score(3)
    assert seen[-1].body.keys() == {"model", "messages", "max_completion_tokens"}
    for result, cause in zip(others, ["content_filter", "I won't", "max_new_tokens", "Too long"], strict=True):
        assert (result.reward, result.failed) == (None, False)
        assert cause in result.error
