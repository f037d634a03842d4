"""The table of placements, against real placement groups on two nodes with 24 pretend GPUs each."""

import time

import pytest
import ray

import local_ray
from projects import PLACEMENTS
from rl_config import ConfigError, load_config, sampler_of
from rl_trainer.planning.placement import place
from rl_trainer.runtime.checks import runnable
from rl_trainer.runtime.launch import reserve


@pytest.fixture(scope="module")
def settings():
    with local_ray.cluster(nodes=[{"num_cpus": 24, "num_gpus": 24}] * 2) as cluster:
        yield lambda overrides: load_config(None, [f"cluster.address={cluster.address}", *overrides.split()])


def reserved():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    return {group["placement_group_id"]: group for group in groups}


@pytest.mark.parametrize(("overrides", "total", "offset", "training", "sampling"), PLACEMENTS)
def test_each_row_reserves_its_devices_and_gives_each_worker_one(
    settings, overrides, total, offset, training, sampling
):
    config = settings(f"actor.devices=16 cluster.devices_per_node=8 {overrides}")
    with reserve(config, placement := place(config)) as (pool_of, _):
        parts = [placement.actor] * bool(training) + [range(at, at + 1) for at in range(len(training), total)]
        pools = list(map(pool_of, parts))
        groups = reserved()
        assert [bundle["GPU"] for group in groups.values() for bundle in group["bundles"].values()] == [1] * total
        devices = [(slot.group.id.hex(), slot.bundle) for pool in pools for slot in pool._reserve()]
        assert sorted(devices) == sorted((name, bundle) for name in groups for bundle in range(8))

        nodes = [groups[name]["bundles_to_node_id"][bundle] for name, bundle in devices]
        assert nodes == sorted(nodes, key=nodes.index)
        sizes = [len(training)] * bool(training) + [1] * (total - len(training))
        assert [pool.world_size for pool in pools] == sizes
        assert (placement.rollout_offset, list(placement.rollout)) == (offset, list(sampling))
    assert not reserved()


@pytest.mark.parametrize(("overrides", "backend"), [("", "vllm"), ("cluster.device=cpu", "local")])
def test_auto_chooses_the_sampler_for_the_clusters_devices_and_not_the_drivers(
    settings, monkeypatch, overrides, backend
):
    monkeypatch.setattr("rl_config.serving.find_spec", lambda name: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    config = settings(f"model.path=owner/name {overrides}")
    assert sampler_of(config).backend == "local"
    assert runnable(config).rollout.backend == backend


def test_a_run_that_the_cluster_can_never_hold_is_refused_with_both_counts(settings):
    config, began = settings("actor.devices=32 cluster.colocate=false"), time.monotonic()
    with (
        pytest.raises(ConfigError, match=r"actor.devices=32.* wants .* 64 GPUs.* available .* 48 GPUs"),
        reserve(config, place(config)),
    ):
        pass
    assert time.monotonic() - began < 30
