import socket
import time

import pytest

from rl_config import ConfigError, SandboxConfig, load_config
from rl_config.support import retries
from rl_config.support.sandbox import Result, SandboxError, open_sandbox
from sandbox_service import sandbox_service

BROKEN = (200, {"status": "SandboxError", "message": "no cgroup", "run_result": None})


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0.001)
    with sandbox_service() as server:
        yield server


def test_programs_run_on_the_service_with_their_limits_and_the_key(service, monkeypatch):
    monkeypatch.setenv("RL_TEST_KEY", "open-sesame")
    monkeypatch.setenv("http_proxy", f"{service.url}/proxy")
    config = SandboxConfig(url=f"{service.url}/run_code", api_key_env="RL_TEST_KEY", timeout_seconds=1, output_mib=0.01)
    sandbox = open_sandbox(config)
    assert sandbox.run("print(input() * 2); exit(4)", "é") == Result("éé\n", "", 4)
    assert sandbox.run("import time; time.sleep(20)") == Result("", "", None, "time")
    assert sandbox.run("print('x' * 20_000)").exceeded == "output"
    assert sandbox.run("bytearray(2 << 30)").stderr.endswith("MemoryError\n")
    assert {key for _, key in service.seen} == {"Bearer open-sesame"}


def test_passing_faults_are_tried_again_and_others_are_the_sandboxs_failure(service):
    sandbox = open_sandbox(SandboxConfig(url=service.url))
    service.faults += [(503, ""), (429, ""), BROKEN]
    assert sandbox.run("print(1)").stdout == "1\n"
    for faults, message in [
        ([BROKEN] * 6, "no cgroup, on try 6"),
        ([(422, "")], "status 422"),
        ([(302, "", ("Location", service.url))], "status 302"),
        ([(503, "", ("Retry-After", "3600"))], "status 503, on try 1"),
        ([(200, {"status": "Success"})], "no program's result"),
    ]:
        service.faults += faults
        with pytest.raises(SandboxError, match=message):
            sandbox.run("print(1)")
        assert not service.faults
    with pytest.raises(SandboxError, match="no answer"):
        sandbox.run("import time; time.sleep(1)", deadline=time.monotonic() + 0.1)


def test_a_service_that_runs_nothing_is_refused_at_the_start(service):
    with pytest.raises(ConfigError, match=r"\(reward\.sandbox\.url\) answers with status 404"):
        open_sandbox(SandboxConfig(url=f"{service.url}/v1"), "reward.sandbox")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="refused"):
            open_sandbox(SandboxConfig(url=f"http://127.0.0.1:{held.getsockname()[1]}"))


def test_a_limit_that_a_service_cannot_keep_is_refused_by_name(service):
    with pytest.raises(ConfigError, match=r"reward\.sandbox\.processes can't apply"):
        load_config({"reward": {"sandbox": {"url": service.url, "processes": 4}}})
