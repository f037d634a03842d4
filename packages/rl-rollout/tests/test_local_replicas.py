import asyncio
from dataclasses import replace

import pytest
import torch

import tiny
from rl_controller import ClassWithInitArgs, Execute, WorkerGroup, register
from rl_controller.replicas.replica_set import ReplicaSet
from rl_controller.replicas.served import ReplicaWorker, ServedReplica
from rl_rollout import Request, SamplingParams
from rl_rollout.routed import RoutedSampler
from sampling import (
    PARAMS,
    mixed_requests,
    record_inputs,
    sample,
    sampler_for,
)


class Replica(ReplicaWorker):
    def __init__(self, local):
        self.local = local

    async def serve(self, request):
        return await self.local.generate(request)

    async def stream(self, request, report):
        return await self.serve(replace(request, on_ids=lambda *partial: report(partial)))

    @register(execute_mode=Execute.RANK_ZERO)
    async def abort(self):
        self.local.abort()


def replica_set(*samplers):
    groups = [WorkerGroup(cls_with_init=ClassWithInitArgs(Replica, local)) for local in samplers]
    return ReplicaSet("rollout", [ServedReplica(group) for group in groups], start=None, max_restarts=0)


def test_routed_replicas_give_the_same_samples_and_each_prompt_goes_to_one():
    replicas, requests = [sampler_for(tiny.model_path(), on_cpu=True) for _ in range(2)], mixed_requests()
    counts = [record_inputs(replica) for replica in replicas]
    routed = sample(RoutedSampler(replica_set(*replicas)), requests)
    assert all(counts)
    assert sum(map(sum, counts)) == 0 + 8 + 8 + 22 + 3 + sum(len(result.ids) for result in routed)
    assert [result.ids for result in routed] == [result.ids for result in sample(replicas[0], requests)]


def test_a_routed_sample_reports_its_ids_as_they_come_also_across_a_pause(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_rollout.local.sampler.REPORT_SECONDS", 0)
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), on_cpu=True)
    seen, sizes = [], []
    request = Request([5, 6, 7], SamplingParams(max_new_tokens=150), seed=3)

    def on_ids(start, ids):
        assert start <= len(seen)
        seen[start:] = ids
        sizes.append(len(seen))

    async def run(pause):
        seen.clear()
        replicas = replica_set(local)
        sampling = asyncio.create_task(RoutedSampler(replicas).generate(replace(request, on_ids=on_ids)))
        if pause:
            while not seen:
                await asyncio.sleep(0)
            await replicas.pause()
            replicas.resume()
        return await sampling

    assert (whole := asyncio.run(run(False))).ids == sample(local, [request])[0].ids
    assert (seen == whole.ids[: len(seen)], len(sizes) > 2) == (True, True)
    paused = asyncio.run(run(True))
    assert seen == paused.ids[: len(seen)]
    assert len(seen) > paused.versions[1][0]


def test_a_paused_sample_continues_under_new_weights(tmp_path):
    old = tiny.save_model(tmp_path / "old", eos_token_id=None)
    new = tiny.save_model(tmp_path / "new", eos_token_id=None, initializer_range=0.3)
    replicas = replica_set(local := sampler_for(old, on_cpu=True))

    async def run():
        pending = asyncio.ensure_future(RoutedSampler(replicas).generate(Request([5, 6], PARAMS, history=[7])))
        while local.progress < 3:
            await asyncio.sleep(0)
        await replicas.pause()
        local.load_weights(tiny.reference(new).named_parameters(), version=1)
        replicas.resume()
        return await pending

    result = asyncio.run(run())
    first, (split, version) = result.versions
    assert (first, version, len(result.ids), result.finish_reason) == ((0, 0), 1, 20, "length")
    assert 3 <= split < 20
    before, after = (tiny.logprobs(tiny.reference(path), [5, 6, 7], result.ids, 0.6) for path in (old, new))
    wanted = torch.cat([before[:split], after[split:]])
    torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=1e-4, rtol=0)


def test_a_routed_request_fails_or_is_cancelled_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_controller.replicas.served._POLL_SECONDS", 0)
    local = sampler_for(tiny.save_model(tmp_path, eos_token_id=None), on_cpu=True)
    routed, counts = RoutedSampler(replica_set(local)), record_inputs(local)

    async def run():
        requests = [Request([5], SamplingParams(max_new_tokens=200)), Request([10**6], PARAMS), Request([5], PARAMS)]
        long, bad, kept = (asyncio.ensure_future(routed.generate(request)) for request in requests)
        assert len((await kept).ids) == 20
        with pytest.raises(ValueError, match="outside the model's vocabulary"):
            await bad
        long.cancel()
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0)

    asyncio.run(run())
    assert len(counts) < 40
