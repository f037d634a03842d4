"""Whole runs with vLLM and a reward model across hosts, against the same run with an actor in one process."""

import pytest

from listening import assert_closed_to_strangers
from projects import assert_rewards, reward_model, run_project, samples, set_reward
from ray_hosts import BY_GRADIENT, assert_same_training

RUN = [*BY_GRADIENT, "trainer.steps=3", "rollout.backend=vllm"]


@pytest.fixture(scope="module")
def judged(cluster):
    """A project whose run `alone` has trained on this machine, and its reward by plain transformers."""
    project = cluster.new_project()
    direct = reward_model(project / "judge")
    set_reward(project, models=[{"path": "./judge"}])
    run_project(project, *RUN, name="alone")
    return project, direct


def seconds_to_connect(head, host):
    return float(host.run(f"TIMEFORMAT=%R; time (exec 3<>/dev/tcp/{head.address}/6379)"))


def test_fsdp_on_two_hosts_with_50_ms_between_them_and_vllm_and_a_reward_model_on_two_more(cluster, judged):
    project, direct = judged
    layout = ["actor.devices=2", "cluster.colocate=false", "rollout.devices=1", "reward.models.0.devices=1"]
    with cluster.network.delay(cluster.hosts[1], 50), cluster.training(project, *RUN, *layout, name="fsdp") as run:
        with run.paused_after(1):
            assert cluster.working() == cluster.hosts
            assert seconds_to_connect(*cluster.hosts[:2]) >= 0.1
        assert "Restart" not in run.ends_with(0)
    assert_same_training(project / "fsdp", project / "alone")
    assert_rewards(samples(project / "fsdp"), direct)


def test_a_megatron_pipeline_on_two_hosts_with_a_replica_that_spans_two_others(cluster, judged):
    project, _ = judged
    pipeline = ["actor.backend=megatron", "actor.devices=2", "actor.parallel.pipeline=2"]
    replica = ["cluster.colocate=false", "rollout.devices=2", "rollout.parallel.tensor=2"]
    # The command needn't run on the head.
    with cluster.training(project, *RUN, *pipeline, *replica, name="megatron", on=2) as run:
        with run.paused_after(1):
            assert cluster.working() == cluster.hosts
            assert_closed_to_strangers(cluster.hosts)
        run.ends_with(0)
    assert_same_training(project / "megatron", project / "alone")
