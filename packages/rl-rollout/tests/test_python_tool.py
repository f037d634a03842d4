"""The built-in tool `python`."""

import pytest

from episodes import Script, call, play, results
from rl_config import ConfigError, SandboxConfig
from rl_rollout.environments.python_tool import python_tool
from sandbox_service import sandbox_service


def test_the_model_is_told_what_its_program_printed_and_how_it_ended():
    python = python_tool(SandboxConfig(timeout_seconds=1), 20)
    assert python("print(6 * 7)") == "42"
    assert python("6 * 7") == "The program printed nothing."
    assert python("exit(3)") == "The program ended with exit code 3."
    assert python("print(1, flush=True); import time; time.sleep(20)") == "1\nThe program was stopped after 1 s."
    long = python("print('x' * 100_000); 1 / 0")
    assert len(long) < 5000
    assert long.endswith("ZeroDivisionError: division by zero")


def test_an_episode_runs_its_code_in_the_sandbox(tmp_path):
    (tmp_path / "secret").write_text("")
    look = f"import os; print(os.path.exists('{tmp_path}/secret'))"
    (rollout,) = play(Script(call("python", code=look), "done"), tools=["python"])
    assert results(rollout) == ["False"]


def test_a_sandbox_that_fails_leaves_the_episode_unscored():
    with sandbox_service() as service:
        # The trial program at the start is run, and the model's is not.
        service.faults += [None, (400, "")]
        script = Script(call("python", code="print(1)"), "done")
        (rollout,) = play(script, tools=["python"], sandbox=SandboxConfig(url=service.url))
    assert rollout.outage
    assert "status 400" in rollout.error


def test_it_is_refused_without_a_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"apt install bubblewrap.*rollout\.sandbox\.url"):
        python_tool(SandboxConfig(), 60)
