"""The task sets of verifiers, against the real library."""

import socket
from pathlib import Path

import psutil
import pytest

from episodes import Script, call, eventually, part, play, results
from library_runs import first_and_last_rewards, reserved_port, train_on
from rl_config import ConfigError
from rl_rollout import task_set_rows

SOURCE = f"verifiers:{Path(__file__).with_name('sample_tasks.py')}"
HEAD = "import verifiers.v1 as vf\nclass Task(vf.Task):\n"
TAIL = "class Tasks(vf.Taskset[Task]):\n  def load(self): yield Task(vf.TaskData(prompt='q'))\n__all__ = ['Tasks']\n"


@pytest.fixture(scope="module", autouse=True)
def _own_home(tmp_path_factory):
    """verifiers reads its vendor's settings there, and keeps its tool servers' folders there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("PRIME_INFERENCE_URL", raising=False)
        yield


def play_tasks(policy, kinds, more="", **settings):
    source = f"{SOURCE}?kinds=[{','.join(kinds)}]&rows={len(kinds)}{more}"
    rows = task_set_rows(source, "data.train")
    return dict(zip(kinds, play(policy, rows, agent="verifiers", data={"train": [source]}, **settings), strict=True))


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """An episode of each kind, the file that a task's command would make, and the server of its judge."""
    file = tmp_path_factory.mktemp("command") / "made"
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as judge:
        patch.setenv("TESTS_FILE", str(file))
        patch.setenv("TESTS_JUDGE", f"http://localhost:{judge.getsockname()[1]}")
        kinds = ["plain", "dialogue", "raises", "slow", "command", "judged", "unreachable"]
        # One at a time: a grader that is away only while others get their rewards would be put down to the reply.
        yield play_tasks(Script("no", "yes"), kinds, tool_timeout_seconds=5, max_concurrent_episodes=1), file, judge


def test_a_run_learns_a_task_set_beside_a_plain_source(tmp_path):
    (plain := tmp_path / "plain.jsonl").write_text('{"prompt": "a", "answer": "yes"}\n')
    data = {
        "train": [{"path": f"{SOURCE}?rows=4", "agent": "verifiers"}],
        "val": [f"{SOURCE}?rows=2&rows_from=4", {"path": str(plain)}],
    }
    functions = [{"name": "exact_match", "sources": ["plain"]}]
    history = train_on(tmp_path, ["yes", "no"], 12, data=data, rollout={}, functions=functions)
    first, last = first_and_last_rewards(history)
    assert first < 1.2 < 1.6 < last
    assert (history[-1]["val/sample_tasks/reward"], history[-1]["val/plain/reward"]) == (2, 1)


def test_rewards_are_weighted_and_a_dialogue_is_one_trajectory(played):
    plain, dialogue = played[0]["plain"], played[0]["dialogue"]
    assert [message["content"] for message in plain.opening] == ["Be brief.", "Say yes."]
    assert (plain.reward, dialogue.reward) == (0, 2)
    assert (dialogue.metrics["says_it"], dialogue.metrics["misbehaves"]) == (1, 0.5)
    assert [part(trajectory, True) for trajectory in dialogue.trajectories] == ["no</s>yes</s>"]


@pytest.mark.parametrize(
    ("kind", "unscored", "message"),
    [
        ("raises", False, "no verdict"),
        ("slow", False, "longer than the task's `timeout.scoring`"),
        ("unreachable", True, "its grader is away"),
        ("command", True, "a model's code is never run bare"),
        ("judged", True, "A judge would send the model's replies to localhost"),
    ],
)
def test_an_episode_without_a_true_reward_has_none(played, kind, unscored, message):
    rollout = played[0][kind]
    assert message in rollout.error
    assert (rollout.reward, rollout.outage) == (None, unscored)


def test_no_command_is_run_and_no_hosted_judge_is_asked(played):
    _, file, judge = played
    assert not file.exists()
    judge.setblocking(False)
    with pytest.raises(BlockingIOError):
        judge.accept()


def test_its_tools_are_served_until_the_run_ends_and_the_model_has_no_shell(tmp_path):
    policy = Script(call("words_whoami") + call("bash", command=f"touch {tmp_path}/made"), "yes")
    rollout = play_tasks(policy, ["plain"], "&tools=true", tool_timeout_seconds=180)["plain"]
    server, shell = results(rollout)
    assert (rollout.reward, len(rollout.trajectories), shell) == (2, 1, "error: unknown tool 'bash'")
    assert not (tmp_path / "made").exists()
    eventually(lambda: not psutil.pid_exists(int(server)))
    assert list((Path.home() / ".cache/verifiers/runtimes/subprocess").iterdir()) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOURCE, r"It never ends\. Say how many"),
        (f"{SOURCE}?rows=0", "`rows` must be a whole number"),
        (f"{SOURCE}?rows=1&colour=red", "colour"),
        (f"{SOURCE}?rows=1&kinds=[image]", "asks for an image"),
        (f"{SOURCE}?rows=1&kinds=[subclass]", "Task 0 can't be rebuilt"),
        ("verifiers:no-such-tasks", "must already be installed"),
    ],
    ids=range(6),
)
def test_a_bad_source_is_refused_by_key(source, message):
    with pytest.raises(ConfigError, match=rf"(?s)^data\.train: .*{message}"):
        task_set_rows(source, "data.train")


def test_a_hosted_judge_in_the_settings_is_refused_unless_its_address_is_named(monkeypatch):
    with reserved_port() as (reserved, _):
        url = f"http://localhost:{reserved.getsockname()[1]}"
        source = f"{SOURCE}?rows=1&task.judges=[{{id: reference, base_url: '{url}'}}]"
        with pytest.raises(ConfigError, match=r"^data\.train: .*A judge would send"):
            task_set_rows(source, "data.train")
        monkeypatch.setenv("PRIME_INFERENCE_URL", url)
        assert len(task_set_rows(source, "data.train")) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("with_runtime", f"{HEAD}  @vf.reward\n  async def run(self, runtime): ...\n{TAIL}", "`run` takes a `runtime`"),
        (
            "with_harness",
            f"{HEAD}  pass\n{TAIL}from verifiers.v1.harnesses.bash import BashHarness\n__all__ += ['BashHarness']",
            "It asks for the harness",
        ),
        ("old_api", "from verifiers import SingleTurnEnv", "SingleTurnEnv"),
    ],
    ids=range(3),
)
def test_a_task_set_that_cannot_be_played_here_is_refused(tmp_path, name, text, message):
    (file := tmp_path / f"{name}.py").write_text(text)
    with pytest.raises(ConfigError, match=rf"^data\.train: .*{message}"):
        task_set_rows(f"verifiers:{file}", "data.train")
