"""MCP servers as tools, against the real library's servers on loopback and on stdio."""

import json
import runpy
import sys
from pathlib import Path

import psutil
import pytest
from starlette.responses import Response

from episodes import Script, call, eventually, play, results
from library_runs import first_and_last_rewards, reserved_port, serving, train_on
from rl_config import ConfigError
from rl_rollout.environments.mcp.servers import read_servers

PROGRAM = Path(__file__).with_name("mcp_server.py")
build = runpy.run_path(str(PROGRAM))["build"]
KEY = "k3y-0f-the-tests-0nly"


def listing(folder, **server):
    (file := folder / "mcp.json").write_text(json.dumps({"mcpServers": {"tests": server}}))
    return str(file)


def guarded(status_of):
    """The server's app, behind a gate that answers a request with `status_of(its headers)` if that gives one."""
    app = build().streamable_http_app()

    async def gate(scope, receive, send):
        status = scope["type"] == "http" and status_of(dict(scope["headers"]))
        await (Response(status_code=status) if status else app)(scope, receive, send)

    return gate


class Acting(Script):
    """Does something before its first turn."""

    def __init__(self, act, *turns):
        super().__init__(*turns)
        self.act = act

    async def generate(self, request):
        if not self.requests:
            self.act()
        return await super().generate(request)


def test_a_run_learns_the_call_whose_result_is_rewarded(tmp_path):
    def got_three(messages):
        return float([message["content"] for message in messages if message["role"] == "tool"][:1] == ["3"])

    with serving(build().streamable_http_app()) as (url, _):
        history = train_on(
            tmp_path,
            [call("divide", a=6, b=2), call("divide", a=6, b=3)],
            12,
            data={},
            rollout={"tools": f"{url}/mcp", "max_turns": 2},
            train_rows=[{"prompt": "a"}],
            rewards=[got_three],
        )
    first, last = first_and_last_rewards(history)
    assert first < 0.6 < 0.8 < last


def test_results_and_errors_reach_the_model_and_a_key_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TESTS_TOKEN", KEY)
    app = guarded(lambda headers: None if headers.get(b"authorization") == f"Bearer {KEY}".encode() else 401)
    calls = call("divide", a=7, b=2) + call("divide", a=1, b=0) + call("divide", a=1) + call("letters", count=3 << 20)
    with serving(app) as (url, _):
        file = listing(tmp_path, url=f"{url}/mcp", headers={"Authorization": "Bearer ${TESTS_TOKEN}"})
        rollouts = play(Script(calls, "done"), [{}] * 4, tools=[file])
        with pytest.raises(ConfigError, match=f"rollout.tools.0: The MCP server {url}/mcp can't be used.*401"):
            play(Script("done"), tools=[f"{url}/mcp"])
    for rollout in rollouts:
        quotient, raised, incomplete, large = results(rollout)
        assert (quotient, rollout.metrics["tool_errors"]) == ("3", 2)
        assert raised.startswith("Error: ")
        assert "b is 0" in raised
        assert "Field required" in incomplete
        assert large.endswith("xxx [cut]")


def test_a_program_gets_only_its_variables_starts_again_after_a_crash_and_ends_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("NOT_PASSED", "secret")
    file = listing(tmp_path, command=sys.executable, args=[str(PROGRAM)], env={"GREETING": "${UNSET_NAME:-hello}"})
    [rollout] = play(Script(call("whoami") + call("crash") + call("whoami"), "done"), tools=[file])
    before, crash, after = results(rollout)
    assert crash.startswith("Error: The server lost the connection twice")
    assert before.split()[1:] == after.split()[1:] == ["hello", "None"]
    assert before != after
    eventually(lambda: not psutil.pid_exists(int(after.split()[0])))


def test_a_server_that_is_full_for_a_while_is_waited_for():
    statuses = []
    with serving(guarded(lambda _: statuses and statuses.pop())) as (url, _):
        policy = Acting(lambda: statuses.append(503), call("divide", a=4, b=2), "done")
        [rollout] = play(policy, tools=[f"{url}/mcp"])
    assert (results(rollout), statuses) == (["2"], [])


@pytest.mark.parametrize("state", ["full", "down"])
def test_a_server_that_stays_away_is_named_and_the_episode_is_unscored(state):
    statuses = []
    with serving(guarded(lambda _: statuses and statuses[0])) as (url, stop):
        policy = Acting(stop if state == "down" else lambda: statuses.append(429), call("divide", a=4, b=2), "done")
        [rollout] = play(policy, tools=[f"{url}/mcp"], tool_timeout_seconds=4)
    assert rollout.outage
    assert f"The MCP server {url}/mcp was {state} for 2 s" in rollout.error


def test_a_server_that_is_away_at_the_start_is_refused(tmp_path):
    with reserved_port() as (_, url), pytest.raises(ConfigError, match=f"{url}/mcp was down for 1 s"):
        play(Script("done"), tools=[f"{url}/mcp"], tool_timeout_seconds=1)
    with pytest.raises(ConfigError, match="The MCP server tests didn't start"):
        play(Script("done"), tools=[listing(tmp_path, command=sys.executable, args=["-c", ""])])


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({}, "either a `command` or a `url`"),
        ({"command": "x", "disabled": True}, "has `disabled`, which isn't supported"),
        ({"command": "x", "args": "y"}, "`args` must be a list"),
        ({"command": "${UNSET_NAME}"}, "UNSET_NAME, which is empty or not set"),
        ({"url": "127.0.0.1", "type": "sse"}, "has the type `sse`"),
        ({"url": "127.0.0.1"}, "must have an address such as"),
    ],
)
def test_a_bad_file_is_refused_by_server(tmp_path, server, message):
    with pytest.raises(ConfigError, match=rf"^rollout\.tools\.0: `tests` in .*mcp\.json.*{message}"):
        read_servers(listing(tmp_path, **server), "rollout.tools.0")
