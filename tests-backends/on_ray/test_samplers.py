"""Samplers in processes of their own: opened without the trainer, and another package's beside the actor."""

import asyncio

import pytest
import ray

import plain_sampler
import tiny
from new_weights import changed, gap
from projects import run_project, write_project
from rl_config import ModelConfig, RolloutConfig
from rl_controller import WorkerGroup
from rl_controller.ray import start_ray
from rl_controller.replicas import ReplicaDown
from rl_rollout import Request, SamplerRegistry, SamplingParams


@pytest.fixture(scope="module", autouse=True)
def on_ray():
    with start_ray():
        yield


def test_two_replicas_get_the_callers_weights_and_a_dead_one_never_hangs_a_call():
    path, prompts = tiny.model_path(), [[5, 6], [7, 8, 9]]

    async def main():
        async with SamplerRegistry.open(ModelConfig(path=path, dtype="float32"), RolloutConfig(devices=2)) as sampler:

            async def largest_gap(model):
                """Prompts that are in progress together go to different replicas."""
                requests = [Request(prompt, SamplingParams(max_new_tokens=6)) for prompt in prompts]
                samples = await asyncio.gather(*map(sampler.generate, requests))
                return max(gap(model, prompt, [sample]) for prompt, sample in zip(prompts, samples, strict=True))

            assert await largest_gap(tiny.reference(path)) < 1e-4
            for version in (1, 2):
                await sampler.load_weights((new := changed(path, version)).named_parameters(), version)
                assert await largest_gap(new) < 1e-4
                await sampler.sleep()
            await sampler.load_weights(new.named_parameters(), 3)

            first, second = (replica.group.workers[0] for replica in sampler._replicas.replicas)
            ray.kill(first)
            while not sampler._replicas.down:
                assert await largest_gap(new) < 1e-4
            with pytest.raises(ReplicaDown, match="Replica 0 is down"):
                await sampler.load_weights(new.named_parameters(), 4)
            ray.kill(second)
            with pytest.raises(ReplicaDown, match="Every replica"):
                await asyncio.gather(*(largest_gap(new) for _ in range(20)))

    asyncio.run(main())


def test_the_actor_empties_its_cache_before_a_replica_on_its_device_receives(tmp_path, monkeypatch):
    plain_sampler.install(tmp_path, monkeypatch)
    calls, split = [], WorkerGroup._split

    def recording(group, name, how, call):
        calls.append((name, how.blocking))
        return split(group, name, how, call)

    monkeypatch.setattr(WorkerGroup, "_split", recording)
    history = run_project(write_project(tmp_path), "rollout.backend=apart", "actor.optimizer.lr=2e-2", "data.val=[]")
    assert [line["rollout/logprob_gap"] < 1e-4 for line in history] == [True] * 2
    order = [call for call in calls if call[0] in ("optimizer_step", "empty_cache", "receive")]
    assert order[:6] == [("optimizer_step", True), ("empty_cache", True), ("receive", True)] * 2
