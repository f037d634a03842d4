import asyncio
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from random import Random

import pytest

from line_counts import counting_lines
from rl_controller import ClassWithInitArgs, WorkerError, WorkerGroup
from rl_controller.replicas.replica_set import ReplicaDown, ReplicaSet, Router
from rl_controller.replicas.served import ReplicaWorker, ServedReplica


class Doubler(ReplicaWorker):
    def __init__(self, fault=None):
        self.fault = fault

    async def serve(self, request):
        if self.fault == "dead":
            raise ReplicaDown("its engine is gone")
        await asyncio.sleep(600 if self.fault == "stuck" else 0)
        return 2 * request


def replica(fault=None):
    return ServedReplica(WorkerGroup(cls_with_init=ClassWithInitArgs(Doubler, fault)), timeout_seconds=0.6)


def test_the_router_keeps_a_key_together_and_otherwise_picks_the_least_loaded():
    router = Router()

    def route(key):
        return router.route(key, range(3))

    with route(1) as first, route(1) as again, route(2) as second:
        with route(3) as third, route(4) as fourth, route(1) as last:
            assert (first, again, second, third, fourth, last) == (0, 0, 1, 2, 1, 0)
        with route(4) as anew, router.route(1, [1, 2]) as moved:
            assert (anew, moved) == (2, 1)


def test_the_requests_of_a_dead_or_stuck_replica_go_to_another_and_a_bad_request_blames_none():
    replicas = ReplicaSet("rollout", [replica("dead"), replica("stuck"), replica()], lambda _: replica(), 1)

    async def main():
        assert await asyncio.gather(*(replicas.serve(n, n) for n in range(9))) == [2 * n for n in range(9)]
        with pytest.raises(TypeError):
            await replicas.serve(0, None)

    asyncio.run(main())
    assert [str(replicas.down[index]) for index in sorted(replicas.down)] == [
        "its engine is gone",
        "It has done nothing for 0.6 s (rollout.timeout_seconds).",
    ]


@pytest.mark.parametrize("faults", [["dead", None], ["dead", "dead"]])
def test_requests_wait_for_a_restart_of_which_there_are_only_so_many(faults):
    starts = iter(faults)
    replicas = ReplicaSet("reward.0", [replica("dead")], lambda _: replica(next(starts)), 2)

    async def main():
        request = asyncio.ensure_future(replicas.serve(0, 4))
        while (await asyncio.wait([request], timeout=0.01))[1]:
            if replicas.down:
                replicas.restart(0)
                await replicas.rejoin([0])
        return request.result()

    if faults[-1]:
        with pytest.raises(ReplicaDown, match=r"Replica 0 of reward\.0 is down, after 2 restarts.*engine is gone"):
            asyncio.run(main())
    else:
        assert asyncio.run(main()) == 8


class InTurn(ReplicaWorker):
    """A request ends only when the driver has the result of the one before."""

    def __init__(self, turns, cancelled):
        self.turns, self.cancelled = turns, cancelled

    async def serve(self, request):
        try:
            await self.turns[request].wait()
        except asyncio.CancelledError:
            self.cancelled.put_nowait(request)
            raise
        return request


def in_turn(count):
    turns, cancelled = [asyncio.Event() for _ in range(count + 1)], asyncio.Queue()
    served = ServedReplica(WorkerGroup(cls_with_init=ClassWithInitArgs(InTurn, turns, cancelled)))

    async def one(number):
        result = await served.serve(number)
        turns[number + 1].set()
        return result

    return [asyncio.ensure_future(one(number)) for number in range(count)], turns, cancelled


def test_results_that_arrive_one_at_a_time_cost_the_same_however_many_wait():
    async def collect(count):
        requests, turns, _ = in_turn(count)
        turns[0].set()
        assert await asyncio.gather(*requests) == list(range(count))

    def lines(count):
        with counting_lines() as events:
            asyncio.run(collect(count))
        return events() / count

    assert lines(400) < 1.2 * lines(50)


def test_a_cancelled_request_is_dropped_on_the_replica_and_the_others_go_on():
    async def main():
        requests, turns, cancelled = in_turn(4)
        turns[0].set()
        await requests[0]
        requests[2].cancel()
        assert await cancelled.get() == 2
        assert await requests[1] == 1
        requests[3].cancel()
        assert await cancelled.get() == 3

    asyncio.run(main())


def test_the_router_chooses_as_a_look_at_every_replica_would():
    random, router, held, among = Random(0), Router(), [], frozenset(range(7))
    for turn in range(3000):
        if turn % 400 == 399:
            among = frozenset(random.sample(range(7), 4))
        if held and random.random() < 0.47:
            held.pop(random.randrange(len(held)))[1].close()
            continue
        loads, stay = Counter(index for index, _ in held), ExitStack()
        held.append((stay.enter_context(router.route(turn, among)), stay))
        assert held[-1][0] == min(sorted(among), key=loads.__getitem__)


def test_a_request_costs_the_same_however_many_replicas_there_are():
    class Echo:
        async def serve(self, request):
            await asyncio.sleep(0)

    async def lines(count):
        replicas = ReplicaSet("rollout", [Echo() for _ in range(count)])
        with counting_lines() as events:
            await asyncio.gather(*(replicas.serve(number, None) for number in range(1024)))
        return events()

    assert asyncio.run(lines(512)) < 1.1 * asyncio.run(lines(2))


class Timed(ReplicaWorker):
    async def serve(self, seconds):
        await asyncio.sleep(seconds)
        return seconds


@pytest.mark.parametrize("replicas", [2, 5000])
def test_many_replicas_let_results_gather_but_not_beyond_the_last(replicas, monkeypatch):
    served, calls = ServedReplica(WorkerGroup(cls_with_init=ClassWithInitArgs(Timed))), []
    call = served.call
    monkeypatch.setattr(served, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    ReplicaSet("rollout", [served] * replicas)

    async def main():
        async with asyncio.timeout(10):
            return await asyncio.gather(*map(served.serve, [0, 0.1, 0.2]))

    assert asyncio.run(main()) == [0, 0.1, 0.2]
    assert (len(calls) == 1) == (replicas > 2)


def test_a_stuck_guest_fails_its_owner_and_is_not_counted_as_down():
    with WorkerGroup(cls_with_init=ClassWithInitArgs(Doubler, "stuck")) as group:
        replicas = ReplicaSet("rollout", [ServedReplica(group, 0.6, guest=True)], lambda _: replica(), 1)
        with pytest.raises(
            WorkerError, match=r"sampler has done nothing for 0.6 s \(rollout.timeout_seconds\)"
        ) as stuck:
            asyncio.run(replicas.serve(0, 1))
    assert stuck.value.is_loss
    assert not replicas.down


BLOCKING = """
import asyncio, time
from rl_controller import ClassWithInitArgs, WorkerGroup
from rl_controller.replicas import ReplicaWorker, ServedReplica

class Blocking(ReplicaWorker):
    async def serve(self, seconds):
        time.sleep(seconds)

async def main():
    replica = ServedReplica(WorkerGroup(cls_with_init=ClassWithInitArgs(Blocking)), 0.5, guest=True)
    await asyncio.create_task(replica.serve(0))
    time.sleep(1)
    print("others may block", flush=True)
    await replica.serve(600)

asyncio.run(main())
"""


def test_a_replica_that_blocks_the_drivers_process_ends_it_and_shows_where():
    ended = subprocess.run([sys.executable, "-c", BLOCKING], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout) == (1, "others may block\n")
    assert "has done nothing for 0.5 s (rollout.timeout_seconds)" in ended.stderr
    assert "line 8 in serve" in ended.stderr
