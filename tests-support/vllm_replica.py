"""One vLLM replica on the running Ray, with this process as the sender of its weights."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from collections import deque

import torch

import tiny
from rl_config import ModelConfig, ParallelConfig
from rl_config.serving import Serving
from rl_controller import Dispatch, Execute, register
from rl_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rl_controller.replicas.served import ServedReplica
from rl_rollout import ReplicaPlan, Request, SamplingParams
from rl_rollout.vllm.worker import VllmWorker


class Probed(VllmWorker):
    @register(execute_mode=Execute.RANK_ZERO)
    async def try_receive(self, version, clear):
        """Returns the error, which would otherwise end the group."""
        if not clear:
            self._clear_caches = lambda: asyncio.sleep(0)
        try:
            await self.receive(version)
        except ValueError as error:
            return str(error)
        finally:
            vars(self).pop("_clear_caches", None)

    @register(execute_mode=Execute.RANK_ZERO)
    async def try_clear(self):
        """Returns the error from clearing the caches while requests hold on to their blocks."""
        await self._pause("keep")
        try:
            await self._clear_caches()
        except RuntimeError as error:
            return str(error)
        finally:
            await self._resume()

    @register(execute_mode=Execute.RANK_ZERO)
    async def steps(self):
        return self.progress()

    @register(execute_mode=Execute.RANK_ZERO)
    async def arguments(self):
        from vllm.engine.arg_utils import AsyncEngineArgs

        names = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        return self._engine.vllm_config.scheduler_config.max_num_seqs, names

    @register(execute_mode=Execute.RANK_ZERO)
    async def engine_pid(self):
        return self._engine.engine_core.resources.engine_manager.processes[0].pid

    @register(Dispatch.ONE_TO_ALL)
    def pid(self):
        return os.getpid()

    @register(Dispatch.ONE_TO_ALL)
    def gpu_uuid(self):
        return str(torch.cuda.get_device_properties(0).uuid)


class Replica:
    def __init__(self, group, runner):
        self.served, self.run = ServedReplica(group, timeout_seconds=120), runner.run
        self.senders = []

    def call(self, method, *arguments):
        return self.run(self.served.call(method, *arguments))

    def serve(self, *requests):
        return self.run(_all(*map(self.served.serve, requests)))

    def sample(self, prompt, count=1, **params):
        params = SamplingParams(**{"max_new_tokens": 12} | params)
        return self.serve(*(Request(prompt, params, seed) for seed in range(count)))

    def connect(self, *senders):
        self.senders = senders
        sources = [source for sender in senders for source in sender.sources]
        self.run(_all(self.served.call("connect", sources), *(asyncio.to_thread(s.connect) for s in senders)))

    def sync(self, weights, version, clear=True):
        """What went wrong, if anything did."""
        stream = functools.reduce(lambda stream, sender: sender.passing(stream), self.senders, weights)
        return self.run(_all(self.served.call("try_receive", version, clear), asyncio.to_thread(deque, stream, 0)))[0]


async def _all(*calls):
    return await asyncio.gather(*calls)


@contextlib.contextmanager
def replica(
    path, *, dtype="float32", task="generate", options=None, cache_bytes=2**26, max_tokens=None, nodes=None, **parallel
):
    """`nodes` has the number of its devices on each node."""
    model, parallel = ModelConfig(path=path, dtype=dtype), ParallelConfig(**parallel)
    serving = Serving(backend="vllm", model=model, task=task, parallel=parallel, options=options or {})
    pool = RayResourcePool(nodes or [serving.replica_size], use_gpu=torch.cuda.is_available())
    plan = ReplicaPlan(
        serving=serving,
        ranks=serving.replica_size,
        sleeps=True,
        max_tokens=max_tokens,
        select_device=tiny.device,
        cache_bytes=lambda _: cache_bytes,
    )
    worker = RayClassWithInitArgs(Probed, plan)
    with pool, asyncio.Runner() as runner:
        group = RayWorkerGroup(pool, worker)
        try:
            yield Replica(group, runner)
        finally:
            group.shutdown()
