"""A cluster whose workers only wait. One process stands for all of them, behind a socket that stands for Ray."""

import asyncio
import contextlib
import inspect
import itertools
import pickle
import threading
import traceback
import zlib
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from rl_controller import ClassWithInitArgs, ResourcePool, WorkerError, WorkerGroup
from rl_controller.columns import bytes_of
from rl_controller.models import Device
from rl_controller.ray import wire
from rl_controller.ray.reply import RayReply
from rl_controller.replicas import ReplicaWorker
from rl_rollout import Generation
from rl_trainer.runtime import launch
from rl_trainer.runtime.events import Events
from rl_trainer.runtime.roles import Roles
from rl_trainer.runtime.sync import StreamSync
from rl_trainer.runtime.workers import EngineWorker, Neighbours


@dataclass(frozen=True)
class Responses:
    """What the replicas answer: a piece of `text` that the request's seed chooses, after the time that it takes."""

    text: np.ndarray
    seconds_per_token: float


class WaitingReplica(ReplicaWorker):
    def __init__(self, responses):
        self._responses = responses

    async def serve(self, request):
        random, text, limit = np.random.default_rng(request.seed), self._responses.text, request.params.max_new_tokens
        length = min(1 + int(random.lognormal(0, 0.5) * limit * 0.55), limit)
        start = random.integers(len(text) - length)
        await asyncio.sleep(length * self._responses.seconds_per_token)
        logprobs = -random.random(length, np.float32)
        return Generation(
            text[start : start + length].copy(), logprobs, "stop" if length < limit else "length", [(0, 0)]
        )

    async def sleep(self, keep_weights):
        pass

    async def wake(self):
        pass


class WaitingEngine(EngineWorker):
    """It reports a checksum of its share as the loss, so that a change of any row or of its rank shows."""

    def __init__(self):
        self._register_dispatch_collect_info("engine", self.rank, True)
        self._model = SimpleNamespace(engine=SimpleNamespace(offload_weights=False, offload_optimizer=False))
        self._device = Device(torch.device("cpu"), 80 * 2**30, native_bfloat16=True)
        self._shares_device, self._temperature = False, 1.0
        self.engine = SimpleNamespace(
            max_tokens_per_micro_batch=16384,
            forward_backward=self._forward_backward,
            optimizer_step=lambda lr: 1.0,
            save=lambda folder: None,
        )

    def _forward_backward(self, batch, loss, **options):
        checksum = self.rank
        for name, column in sorted(batch.batch.items()):
            checksum = zlib.crc32(bytes_of(batch.flat(name) if column.is_nested else column), checksum)
        return {"loss": checksum, "tokens": len(batch.flat("response_ids")), "logprob_gap": 0.0, "clipped": 0}

    def publish(self, version):
        pass


def run_workers(channel, ranks, responses):
    """Builds the workers and runs their calls, until the driver hangs up."""
    incoming, outgoing, workers = channel.makefile("rb"), channel.makefile("wb"), {}
    kinds = {"actor": ClassWithInitArgs(WaitingEngine), "rollout": ClassWithInitArgs(WaitingReplica, responses)}

    async def answer(number, rank, role, method, message):
        try:
            args, kwargs = wire.unpack(message, only_reader=True)
            if (role, rank) not in workers:
                workers[role, rank] = kinds[role].build(rank, ranks)
            result = getattr(workers[role, rank], method)(*args, **kwargs)
            packed = wire.pack(await result if inspect.isawaitable(result) else result)
        except Exception:
            packed = WorkerError(traceback.format_exc(), rank)
        pickle.dump((number, rank, packed), outgoing, protocol=5)
        outgoing.flush()

    def read(loop):
        with contextlib.suppress(EOFError):
            while call := pickle.load(incoming):
                asyncio.run_coroutine_threadsafe(answer(*call), loop)

    async def main():
        await asyncio.to_thread(read, asyncio.get_running_loop())

    with channel, incoming, outgoing:
        asyncio.run(main())


class SimulatedExecutor:
    """The driver's end of the socket. It counts the calls by method, and the bytes of their arguments."""

    remote = True

    def __init__(self, channel):
        self.calls, self.bytes_sent = Counter(), 0
        self._channel, self._outgoing, self._sending = channel, channel.makefile("wb"), threading.Lock()
        self._numbers, self._replies = itertools.count(), {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def submit(self, role, method, calls, keep=False):
        messages = wire.pack_calls(list(calls.values()))
        number, reply = next(self._numbers), RayReply(None, role, method, list(calls))
        self._replies[number] = reply
        with self._sending:
            for rank, message in zip(calls, messages, strict=True):
                pickle.dump((number, rank, role, method, message), self._outgoing, protocol=5)
                self._outgoing.flush()
                parts = [message] if isinstance(message, bytes) else [message.pickled, *message.buffers]
                self.bytes_sent += sum(map(len, parts))
            self.calls[method] += len(calls)
        return reply

    async def run_async(self, role, method, calls):
        reply = self.submit(role, method, calls)
        await asyncio.wrap_future(reply.outcome)
        return reply.values()

    def shutdown(self):
        pass

    def close(self):
        with self._channel, self._outgoing:
            pickle.dump(None, self._outgoing)
        self._reader.join()

    def _read(self):
        with self._channel.makefile("rb") as incoming, contextlib.suppress(EOFError):
            while True:
                number, rank, answer = pickle.load(incoming)
                reply = self._replies[number]
                reply.answers[rank] = answer
                if isinstance(answer, WorkerError):
                    reply.end(answer)
                elif len(reply.answers) == len(reply.ranks):
                    self._replies.pop(number).end()


@contextlib.contextmanager
def cluster(channel):
    """Inside, a run gets its workers from `run_workers` at the other end of `channel`. Gives their executor."""
    executor = SimulatedExecutor(channel)

    class Launcher(launch._Launcher):
        def _group(self, devices, worker):
            return WorkerGroup(ResourcePool([len(devices)]), worker, executor=lambda *_: executor)

    def start(plan, stack, *_):
        launcher = Launcher(plan, stack, len, Neighbours(plan.config.cluster))
        engines = launcher.start_engines()
        sampler = launcher.serve(plan.placement.sampler, engines.pop("rollout"))
        stack.callback((events := Events()).close)
        return Roles(events, engines, sampler, [], StreamSync(engines["actor"], {}))

    with contextlib.closing(executor), mock.patch.object(launch, "_start", start):
        yield executor
