"""The time to collect results that a replica finishes one at a time: python benchmarks/collecting.py"""

import asyncio
import time

from rl_controller import ClassWithInitArgs, WorkerGroup
from rl_controller.replicas.replica_set import ReplicaSet
from rl_controller.replicas.served import ReplicaWorker, ServedReplica


class InTurn(ReplicaWorker):
    async def serve(self, turn):
        await turn.wait()


async def collect(count):
    replica = ServedReplica(WorkerGroup(cls_with_init=ClassWithInitArgs(InTurn)))
    replicas, turns = (
        ReplicaSet("rollout", [replica], lambda _: replica, 0),
        [asyncio.Event() for _ in range(count + 1)],
    )

    async def one(number):
        await replicas.serve(number, turns[number])
        turns[number + 1].set()

    began = time.process_time()
    turns[0].set()
    await asyncio.gather(*map(one, range(count)))
    return time.process_time() - began


if __name__ == "__main__":
    for count in (1024, 8192):
        print(f"{count} results: {asyncio.run(collect(count)):.2f} s of CPU time")
