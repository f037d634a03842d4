"""What the controller costs over raw Ray: python benchmarks/controller.py [--workers 2]

Raw Ray is a plain actor per worker that echoes its part of a numpy array. It neither joins the parts nor makes them
writable, and the controller does both. One row has it join them as well.
"""

import argparse
import statistics
import time

import numpy as np
import psutil
import ray
import torch

from rl_controller import Batch, Dispatch, Worker, register
from rl_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, start_ray

MIB = 2**20
ROWS = 256


class Echo(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def nothing(self):
        pass

    @register(Dispatch.DP_COMPUTE_PROTO)
    def echo(self, data):
        return data


@ray.remote
class Raw:
    def nothing(self):
        pass

    def echo(self, data):
        return data


def compare(name, ours, raw, repeats):
    """Medians of short alternating rounds, so that a busy machine slows both alike.

    The first half isn't counted: each process faults on each page of the object store once, which flatters the ratio.
    """
    seconds = {ours: [], raw: []}
    for _ in range(30):
        for action, times in seconds.items():
            for _ in range(repeats):
                start = time.perf_counter()
                action()
                times.append(time.perf_counter() - start)
    mine, theirs = (statistics.median(times[15 * repeats :]) * 1000 for times in seconds.values())
    print(f"{name:<28}{mine:8.2f} ms   raw Ray {theirs:8.2f} ms   ratio {mine / theirs:.2f}")


def own_memory():
    """MiB, without the pages of the object store, which every process maps."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / MIB


def main(workers):
    array = np.random.default_rng(0).random((ROWS, 64 * MIB // ROWS // 4), np.float32)
    dense = Batch.from_dict({"x": torch.from_numpy(array)})
    tokens = torch.from_numpy(array).view(torch.int64).flatten()
    ids = tokens.tensor_split(sorted(np.random.default_rng(0).integers(len(tokens), size=2 * ROWS - 1).tolist()))
    groups = torch.arange(ROWS) // 8
    ragged = Batch.from_dict({"prompt_ids": ids[:ROWS], "response_ids": ids[ROWS:], "group_id": groups})
    with start_ray(), RayWorkerGroup(RayResourcePool([workers], use_gpu=False), RayClassWithInitArgs(Echo)) as group:
        actors = [Raw.remote() for _ in range(workers)]

        def raw_echo():
            parts = np.array_split(array, workers)
            return ray.get([actor.echo.remote(part) for actor, part in zip(actors, parts, strict=True)])

        compare("empty call", group.nothing, lambda: ray.get([actor.nothing.remote() for actor in actors]), 100)
        compare("64 MiB, dense", lambda: group.echo(dense), raw_echo, 5)
        compare("64 MiB, raw Ray joins too", lambda: group.echo(dense), lambda: np.concatenate(raw_echo()), 5)
        compare("64 MiB, balanced by tokens", lambda: group.echo(ragged), raw_echo, 5)
        memory = []
        for _ in range(50):
            group.echo(dense)
            memory.append(own_memory())
        print("driver memory in MiB at steps 1, 10, 25, 50:", *(f"{memory[step - 1]:.0f}" for step in (1, 10, 25, 50)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    main(parser.parse_args().workers)
