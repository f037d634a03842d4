"""The user's code runs in host processes, where it can't harm the run or other episodes."""

import asyncio
import enum
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal

import pytest

from episodes import NO_TOOLS, QUESTION, Script, call, eventually, part, play, results, tokenizer, user
from rl_config import ConfigError, DataConfig, RolloutConfig
from rl_rollout import Outage, SamplingParams, Task, load_agent


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def note(file, *words):
    with file.open("a") as lines:
        lines.write(" ".join(map(str, words)) + "\n")


def misbehave(how):
    match how:
        case "spin":
            while True:
                pass
        case "hold the GIL":
            re.match(r"(a+)+$", "a" * 99 + "b")
        case "sleep":
            time.sleep(600)
        case "child":
            subprocess.run(["sleep", "600"], check=False)
        case "exit":
            os._exit(3)


def recorded_game(log, is_async=False):
    """Its first step does what the row says. It notes its process when it is reset and when it is closed."""

    class Game:
        def reset(self, how):
            self.how, self.steps = how, 0
            note(log, "open", os.getpid(), id(self))

        def step(self, text):
            return self.async_move() if is_async else self.move()

        async def async_move(self):
            return self.move()

        def move(self):
            self.steps += 1
            if self.steps == 1:
                misbehave(self.how)
            return "on", 1.0, self.steps == 2

        def close(self):
            note(log, "close", os.getpid(), id(self), self.how)

    return user(Game)


def noted(log, word):
    return [line.split()[1:3] for line in log.read_text().splitlines() if line.startswith(word)]


class Patient(Script):
    """An episode that goes well is still in its second turn when the host is lost."""

    async def generate(self, request):
        if request.history and "Error" not in tokenizer().decode(request.history):
            await asyncio.sleep(1.5)
        return await super().generate(request)


@pytest.mark.parametrize("how", ["spin", "child", "sleep"])
def test_a_call_that_hangs_is_told_to_the_model_and_costs_no_other_episode(tmp_path, caplog, how):
    log, rows = tmp_path / "log", [{"how": how}, {"how": "well"}]
    bad, good = play(Script("go"), rows, environment=recorded_game(log), tool_timeout_seconds=0.5)
    assert (bad.messages[1]["content"], bad.reward, good.reward) == ("Error: No result within 0.5 s.", 1, 2)
    assert "in misbehave" in caplog.text
    assert len(noted(log, "open")) == 2
    assert sorted(noted(log, "open")) == sorted(noted(log, "close"))
    assert all(is_gone(pid) for pid, _ in noted(log, "open"))


@pytest.mark.parametrize(("how", "is_async"), [("hold the GIL", False), ("sleep", True), ("exit", False)])
def test_the_other_episodes_of_a_lost_host_start_again_with_their_seeds(tmp_path, caplog, how, is_async):
    log, rows, script = tmp_path / "log", [{"how": "well"}, {"how": how}], Patient("go")
    good, bad = play(script, rows, environment=recorded_game(log, is_async), tool_timeout_seconds=0.5)
    assert (good.reward, good.error, good.metrics["turns"], good.environment.steps) == (2, None, 2, 2)
    first_seeds = [request.seed for request in script.requests if not request.history]
    assert len(first_seeds) > len(set(first_seeds)) == 2
    assert "2 episodes start again" in caplog.text
    if how == "exit":
        assert ("ended its process (exit code 3)" in bad.error, bad.outage, bad.metrics["turns"]) == (True, False, 1)
    else:
        assert (bad.messages[1]["content"], bad.reward) == ("Error: No result within 0.5 s.", 1)
        assert "in misbehave" in caplog.text
    assert all(is_gone(pid) for pid, _ in noted(log, "open"))


def test_a_host_with_a_call_left_in_it_is_replaced_and_a_tool_that_crashes_is_told_to_the_model():
    def act(how: str):
        misbehave(how)
        return os.getpid()

    async def run():
        loop = load_agent(RolloutConfig(tools=[user(act)], tool_timeout_seconds=0.5), tokenizer(), frozenset(), None)
        task, seen = Task(QUESTION, [1], {}, SamplingParams(max_new_tokens=999), 0, 0, 0), []
        for how in ("well", "sleep", "well", "exit"):
            script = Script(call("act", how=how) + call("act", how="well"), "done")
            seen.append(results(await loop.run(script, task)))
        await asyncio.to_thread(eventually, lambda: is_gone(seen[0][0]))
        await loop.aclose()
        return seen

    first, hung, later, crashed = asyncio.run(run())
    assert first[0] == first[1] == hung[1] != later[0]
    assert (crashed[0], crashed[1].isdigit()) == ("Error: The call ended its process (exit code 3).", True)


def test_an_environments_processes_end_with_it_and_one_that_is_shared_stays(tmp_path):
    shared = []

    class Shell:
        def reset(self):
            self.cycle, self.process = self, subprocess.Popen(["sleep", "600"], start_new_session=True)
            if not shared:
                shared.append(subprocess.Popen(["sleep", "600"], start_new_session=True))
            note(tmp_path / "pids", self.process.pid, subprocess.Popen(["sleep", "600"]).pid)

        def step(self, text):
            earlier = (tmp_path / "pids").read_text().split()[:-2]
            (tmp_path / "shared").write_text(str(shared[0].pid))
            return "", sum(map(is_gone, earlier)) + 10 * (shared[0].poll() is None), True

    rollouts = play(Script("go"), [{}] * 2, environment=user(Shell), max_concurrent_episodes=1)
    assert [rollout.reward for rollout in rollouts] == [10, 12]
    eventually(lambda: is_gone((tmp_path / "shared").read_text()))


def test_no_more_are_open_than_allowed_and_each_is_closed_also_after_a_failure():
    opened = set()

    class Counted:
        def reset(self, fails):
            opened.add(self)
            self.most = len(opened)
            assert not fails

        def step(self, text):
            time.sleep(0.05)
            return "", max(self.most, len(opened)), True

        async def close(self):
            await asyncio.sleep(0.02)
            opened.discard(self)

    rows = [{"fails": number % 3 == 0} for number in range(12)]
    rollouts = play(Script("go"), rows, environment=user(Counted), max_concurrent_episodes=3)
    assert [rollout.error is not None for rollout in rollouts] == [row["fails"] for row in rows]
    assert max(rollout.reward or 0 for rollout in rollouts) == 3


def test_a_cancelled_episode_is_closed_in_the_middle_of_a_call(tmp_path):
    log = tmp_path / "log"

    async def cancel(work):
        task = asyncio.create_task(work)
        await asyncio.to_thread(eventually, log.exists)
        await asyncio.sleep(0.2)
        task.cancel()
        await asyncio.wait([task])

    rows = [{"how": "child"}, {"how": "sleep"}]
    play(Script("go"), rows, environment=recorded_game(log), drive=lambda work: asyncio.run(cancel(work)))
    assert len(noted(log, "close")) == 2


KILLED_RUN = """
import asyncio, os, subprocess, sys
import rl_rollout.hosts.host
from rl_config import RolloutConfig
from rl_config.support.pickling import dumps
from rl_rollout.environments.tool_program import ToolProgram
from rl_rollout.hosts.pool import HostPool
ACT, rl_rollout.hosts.host.EXIT_SECONDS = sys.argv[1], int(sys.argv[2])
class Game:
    def reset(self):
        self.opened = True
        print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid, "torch" in sys.modules)
        exec(ACT)
    def close(self):
        print("closed", self.opened)
pool = HostPool(dumps(ToolProgram(RolloutConfig(), {}, Game)), "rollout.environment", 60)
asyncio.run(pool.session({}, None, stateful=True, alone=False).call("reset", None))
"""


@pytest.mark.parametrize(
    ("act", "grace", "last_words"), [("import time; time.sleep(60)", "10", "closed True\n"), ("9**9**9", "1", "")]
)
def test_a_host_has_no_torch_and_ends_with_a_killed_run_after_closing_what_it_can(act, grace, last_words):
    with subprocess.Popen([sys.executable, "-c", KILLED_RUN, act, grace], stderr=subprocess.PIPE, text=True) as run:
        host, child, has_torch = run.stderr.readline().split()
        time.sleep(0.2)
        run.kill()
        assert (has_torch, run.stderr.read()) == ("False", last_words)
    eventually(lambda: is_gone(host) and is_gone(child))


def with_alarm(seconds):
    def ring(*_):
        raise TimeoutError("rang")

    try:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        time.sleep(seconds)
        return "in time"
    except BaseException as error:
        return str(error)


def test_a_tool_or_an_environment_may_set_an_alarm():
    def query(seconds: float):
        return with_alarm(seconds)

    class Timed:
        def reset(self):
            self.moves = []

        def step(self, text):
            self.moves.append(with_alarm(float(text)))
            return "on", 1, len(self.moves) == 2

    script = Script(call("query", seconds=0), call("query", seconds=9), "done")
    assert [results(one) for one in play(script, [{}] * 3, tools=[user(query)])] == [["in time", "rang"]] * 3
    rollouts = play(Script("0", "9"), [{}] * 2, environment=user(Timed))
    assert [rollout.environment.moves for rollout in rollouts] == [["in time", "rang"]] * 2


@pytest.mark.parametrize("room", [30, 100, 333, 1000])
def test_an_observation_that_does_not_fit_is_cut_and_leaves_the_model_room(room):
    def fetch(size: int):
        return ["word"] * size

    turn = call("fetch", size=200_000) + call("fetch", size=1)
    params = SamplingParams(max_new_tokens=len(turn) + 1 + room)
    (rollout,) = play(Script(turn, "done"), tools=[user(fetch)], params=params)
    long, short = results(rollout)
    assert (long[:3], long.endswith(" [cut]"), short, len(long) < 1010) == ("['w", True, "['word']", True)
    assert rollout.tool_results == [long, ["word"]]
    (made,) = rollout.trajectories
    assert made.truncated == (room == 30)
    if not made.truncated:
        assert long in part(made, False)
        assert 0.4 * room < len(part(made, False)) - 6 <= room / 2


def served_game(server):
    """Its server is a file: without it the server is down. It allows as many sessions as the file says."""
    sessions = set()

    class Full(Exception):
        status = 429

    class Remote:
        def reset(self, move="fine"):
            self.move = move
            if not server.exists():
                raise RuntimeError("no session") from ConnectionRefusedError("127.0.0.1:9")
            if len(sessions) >= int(server.read_text()):
                raise Full
            sessions.add(self)

        def step(self, text):
            time.sleep(0.7 if self.move == "slow" else 0)
            if self.move == "stop the server":
                server.unlink()
            if self.move == "bad address" or not server.exists():
                raise ConnectionResetError("127.0.0.1:9")
            if self.move == "outage":
                raise Outage("The disk is full.")
            return "", 1, True

        def close(self):
            sessions.discard(self)

    return user(Remote)


def test_a_server_that_is_down_or_full_for_a_while_costs_no_episode(tmp_path):
    server = tmp_path / "server"
    (tmp_path / "ready").write_text("1")
    starting = threading.Timer(0.7, (tmp_path / "ready").rename, [server])

    def drive(work):
        starting.start()
        return asyncio.run(work)

    rows = [{"move": "slow"}] * 3
    rollouts = play(Script("go"), rows, environment=served_game(server), tool_timeout_seconds=1.5, drive=drive)
    assert [rollout.reward for rollout in rollouts] == [1] * 3


def test_a_server_that_stays_down_is_named_and_its_episodes_are_unscored(tmp_path):
    (server := tmp_path / "server").write_text("9")
    rows = [{"move": "outage"}, {"move": "stop the server"}, *[{}] * 50]
    settings = {"tool_timeout_seconds": 1, "max_concurrent_episodes": 1}
    rollouts = play(Script("go"), rows, environment=served_game(server), **settings)
    assert {(rollout.outage, rollout.reward) for rollout in rollouts} == {(True, None)}
    assert "The disk is full" in rollouts[0].error
    assert all("server was down for 1 s" in rollout.error for rollout in rollouts[1:])


def test_a_refusal_that_the_models_move_causes_is_a_failure(tmp_path):
    (server := tmp_path / "server").write_text("9")
    rows = [{"move": "bad address"}, {"move": "slow"}]
    bad, good = play(Script("go"), rows, environment=served_game(server), max_turns=2)
    assert (bad.outage, "ConnectionResetError" in bad.error, bad.metrics["turns"], good.reward) == (False, True, 2, 1)


def test_objects_share_their_state_in_the_host_and_are_described_as_functions_are():
    class Unit(enum.Enum):
        METRE = "m"

    class Ruler:
        """Measures."""

        def __call__(self, unit: Unit, side: "Literal['left']" = "left") -> "list[int]":
            seen.append(unit)

    def count(start: int, step: int):
        """Counts."""
        return start + step * len(seen)

    class Game:
        def reset(self):
            seen.append("reset")

        def close(self):
            pass

        def look(self, door: str) -> Unit:
            return door

    seen, objects = [], {"tools": [Ruler(), functools.partial(count, step=10)], "environment": {"game": Game}}
    script = Script(call("Ruler", unit="m") + call("count", start=1) + call("look", door="x"), "done")
    (rollout,) = play(script, [{"environment": "game"}], text=NO_TOOLS, objects=objects)
    assert (results(rollout), seen) == (["None", "21", "x"], [])
    prompt = tokenizer().decode(rollout.trajectories[0].prompt_ids)
    ruler, counter, look = [json.loads(line) for line in prompt.splitlines() if line.startswith("{")]
    assert (ruler["description"], ruler["parameters"]["required"], look["name"]) == ("Measures.", ["unit"], "look")
    assert [one["enum"] for one in ruler["parameters"]["properties"].values()] == [["m"], ["left"]]
    assert list(counter["parameters"]["properties"]) == ["start"]


def test_objects_that_cannot_work_are_refused(tmp_path):
    lock = threading.Lock()
    (tmp_path / "crash.py").write_text("import os\nos._exit(4)")

    def locked():
        return lock

    class Game:
        def reset(self): ...

    refusals = {
        "can't be sent to a host process: cannot pickle": {"tools": [locked]},
        "must be a list": {"tools": locked},
        r"tools\[0\]: .* write it with `def`": {"tools": [lambda: 1]},
        "pass its class": {"environment": Game()},
        "Both `environment` and rollout.environment": {"environment": Game, "config": {"environment": "a.py:B"}},
        "runs its own tools": {"agent": locked, "tools": [locked]},
        "system_prompt would be ignored": {"agent": locked, "data": DataConfig(system_prompt="s")},
        r"must take \(row, url\)": {"agent": lambda: 1},
        r"ended the host process \(exit code 4\)": {"tools": [str(tmp_path / "crash.py")]},
    }
    for message, given in refusals.items():
        with pytest.raises(ConfigError, match=message):
            load_agent(RolloutConfig(**given.pop("config", {})), tokenizer(), frozenset(), None, **given)


def test_redirected_output_and_module_state_stay_in_the_host(tmp_path, capfd):
    (tmp_path / "kit.py").write_text(
        "import atexit, io, sys\nCALLS = []\natexit.register(lambda: print('calls:', len(CALLS), file=sys.stderr))\n"
        "def count():\n    sys.stdout = io.StringIO()\n    CALLS.append(1)\n"
    )
    before = sys.stdout
    play(Script(call("count"), "done"), [{}] * 5, tools=[str(tmp_path / "kit.py")])
    assert (sys.stdout is before, "kit" in sys.modules, "calls: 5" in capfd.readouterr().err) == (True, False, True)
