import asyncio
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_config.support.process import ChildProcess
from rl_reward import Sample, pool, silence


@pytest.fixture
def misbehave():
    def act(completion):
        match completion:
            case "spin":
                re.match(r"(a+)+$", "a" * 99 + "b")
            case "sys.exit":
                sys.exit(3)
            case "os._exit":
                os._exit(3)
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
        return 1

    return act


def test_a_bad_call_costs_only_its_sample(make_loop, score, misbehave):
    expected = {
        "spin": r"time limit of 0\.4 s.*test_workers\.py.* in act",
        "sys.exit": "SystemExit: 3",
        "os._exit": "exit code 3",
        "segfault": r"signal 11.* in act",
        "freeze": "time limit",
    }
    scores = score(make_loop(misbehave, timeout=0.4), *(c for bad in expected for c in (bad, "fine")))
    assert [s.reward for s in scores] == [None, 1] * len(expected)
    assert all(s.failed for s in scores[::2])
    for failed, pattern in zip(scores[::2], expected.values(), strict=True):
        assert re.search(f"`act`.*{pattern}", failed.error, re.DOTALL)


@pytest.mark.parametrize(
    ("bad", "place", "message"),
    [
        ("spin", "inline", "time limit"),
        ("spin", "subtask", "time limit"),
        ("spin", "thread", "time limit"),
        ("segfault", "inline", "signal 11"),
        ("os._exit", "thread", "exit code 3"),
        ("sys.exit", "subtask", "SystemExit: 3"),
    ],
)
def test_async_calls_that_shared_a_lost_worker_are_run_again(make_loop, score, misbehave, bad, place, message):
    async def inline(completion):
        return misbehave(completion)

    async def reward(completion):
        await asyncio.sleep(0.1 if completion == "fine" else 0.02)
        if place == "thread":
            return await asyncio.to_thread(misbehave, completion)
        return await (asyncio.create_task(inline(completion)) if place == "subtask" else inline(completion))

    scores = score(make_loop(reward, timeout=0.4), "fine", bad, "fine")
    assert [s.reward for s in scores] == [1, None, 1]
    assert message in scores[1].error


def test_async_calls_run_concurrently_in_one_worker(make_loop, score):
    arrived = []

    async def meet():
        arrived.append(1)
        while len(arrived) < 64:
            await asyncio.sleep(0.01)
        return 1

    assert [s.reward for s in score(make_loop(meet, timeout=5), *"a" * 64)] == [1] * 64


def test_an_async_call_that_waits_too_long_says_where_and_its_worker_is_replaced(make_loop, score, is_gone):
    async def judge(completion):
        await asyncio.sleep(float(completion))
        return os.getpid()

    loop = make_loop(judge, timeout=0.4)
    late, fine = score(loop, "600", "0")
    assert "time limit" in late.error
    assert "await asyncio.sleep(float(completion))" in late.error
    assert score(loop, "0")[0].reward
    assert is_gone(fine.reward)


def test_waiting_for_a_worker_or_for_a_blocking_neighbour_is_not_charged(make_loop, score):
    def plain():
        time.sleep(0.1)
        return 1

    async def blocking():
        await asyncio.sleep(0.01)
        return plain()

    assert [s.reward for s in score(make_loop(plain, blocking, timeout=0.5), *"a" * 8)] == [2] * 8


def test_starting_a_worker_is_not_charged_and_a_failed_restart_is_reported(make_loop, score, tmp_path):
    file = tmp_path / "r.py"
    file.write_text("import os, time\ntime.sleep(0.5)\ndef f(completion): return len(completion) or os._exit(1)")
    loop = make_loop(f"{file}:f", timeout=0.3)
    assert [s.reward for s in score(loop, "", "a")] == [None, 1]
    file.unlink()
    assert "doesn't exist" in score(loop, "", "a")[1].error
    file.write_text("def f(completion): return 2")
    assert score(loop, "a")[0].reward == 2


def test_limits_hold_while_the_callers_loop_is_blocked(make_loop, tmp_path, eventually):
    def reward(completion):
        time.sleep(float(completion))
        (tmp_path / completion).touch()
        return 1

    async def main(loop):
        scoring = asyncio.create_task(loop.score([Sample(prompt="Q", completion=c) for c in ("600", "0.05")]))
        await asyncio.sleep(0.01)
        eventually((tmp_path / "0.05").exists)
        time.sleep(0.5)
        return await scoring

    assert [s.reward for s in asyncio.run(main(make_loop(reward, timeout=0.3)))] == [None, 1]


def test_a_stuck_worker_is_killed_with_its_children(make_loop, score, tmp_path, eventually, is_gone):
    def reward():
        children = [subprocess.Popen(["sleep", "60"], start_new_session=apart) for apart in (False, True)]
        (tmp_path / "pids").write_text(f"{os.getpid()} {children[0].pid} {children[1].pid}")
        children[0].wait()

    assert "time limit" in score(make_loop(reward, timeout=0.5), "a")[0].error
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_a_worker_ignores_stop_signals_and_is_replaced_if_killed_while_idle(make_loop, score):
    loop = make_loop(lambda: os.getpid())
    pid = int(score(loop, "a")[0].reward)
    assert os.getpgid(pid) != os.getpgid(0)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    assert score(loop, "a")[0].reward == pid
    os.kill(pid, signal.SIGKILL)
    assert score(loop, "a")[0].reward not in (None, pid)


def test_close_ends_the_workers_and_a_waiting_score(make_loop, score, tmp_path, eventually, is_gone):
    def reward():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    loop = make_loop(reward)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(score, loop, "a", "b")
        eventually(lambda: any(tmp_path.iterdir()))
        loop.close()
        with pytest.raises(RuntimeError, match="closed"):
            waiting.result()
    assert is_gone(next(tmp_path.iterdir()).name)
    with pytest.raises(RuntimeError, match="closed"):
        score(loop, "a")


def test_a_spinning_worker_and_its_child_die_with_a_killed_parent(eventually, is_gone):
    script = """
import asyncio, os, re, subprocess, sys
from rl_config import RewardConfig
from rl_reward import RewardLoop, Sample
def spin():
    print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
    re.match(r"(a+)+$", "a" * 99 + "b")
loop = RewardLoop(RewardConfig(workers=1), [spin])
if os.fork() == 0:  # Like a data loader's process, this one outlives the parent.
    sys.stdin.read()
    os._exit(0)
asyncio.run(loop.score([Sample(prompt="Q", completion="")]))
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        worker, child = map(int, parent.stderr.readline().split())
        parent.kill()
        try:
            eventually(lambda: is_gone(worker) and is_gone(child))
        finally:
            if not is_gone(worker):
                os.killpg(worker, signal.SIGKILL)


def test_a_function_that_always_hangs_is_named_and_given_up_on(make_loop, score, caplog, monkeypatch):
    async def hang(completion):
        await asyncio.sleep(600 if completion == "hang" else 0)
        return 1

    monkeypatch.setattr(pool, "_ASYNC_CALLS_PER_WORKER", 4)
    monkeypatch.setattr(silence, "SILENT_SECONDS", 0.01)
    loop = make_loop(hang, timeout=0.2)
    scores = score(loop, *["hang"] * 500)
    assert sum(s.failed for s in scores) == 8
    assert all("time limit" in s.error for s in scores)
    assert "`hang` has answered nothing" in caplog.messages[0]
    assert "`hang` exceeded the time limit" in caplog.messages[1]
    assert score(loop, "fine")[0].reward == 1


def test_a_group_that_hangs_costs_no_other_samples(make_loop, score):
    loop = make_loop(lambda completion: len(completion) or os._exit(1))
    assert [s.reward for s in score(loop, *[""] * 7, *"a" * 14)] == [None] * 7 + [1] * 14


def test_quick_calls_travel_many_to_a_message(make_loop, score, monkeypatch):
    loop, messages, send = make_loop(lambda completion: len(completion)), [], ChildProcess.send
    monkeypatch.setattr(ChildProcess, "send", lambda child, message: messages.append(1) or send(child, message))
    assert [s.reward for s in score(loop, *("a" * (n % 9) for n in range(2000)))] == [n % 9 for n in range(2000)]
    assert len(messages) < 200


def test_a_bad_call_among_quick_ones_costs_only_its_sample(make_loop, score, misbehave):
    completions = ["fine"] * 300
    completions[100], completions[200] = "os._exit", "spin"
    scores = score(make_loop(misbehave, timeout=0.4), *completions)
    assert [s.reward for s in scores] == [1 if completion == "fine" else None for completion in completions]
    assert "exit code 3" in scores[100].error
    assert "time limit" in scores[200].error


def test_slow_calls_among_quick_ones_are_spread_over_the_workers(make_loop, score):
    def worker_of(completion):
        time.sleep(float(completion))
        return os.getpid()

    loop = make_loop(worker_of, workers=2)
    score(loop, *["0"] * 200)
    assert len({s.reward for s in score(loop, *["0.1"] * 6, *["0"] * 200)[:6]}) == 2
