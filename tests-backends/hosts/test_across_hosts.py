"""Whole runs with vLLM and a reward model across hosts, against the same run with an actor in one process."""

import pytest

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


def test_fsdp_on_two_hosts_with_vllm_on_a_third_and_a_reward_model_on_a_fourth(cluster, judged):
    project, direct = judged
    layout = ["actor.devices=2", "cluster.colocate=false", "rollout.devices=1", "reward.models.0.devices=1"]
    with cluster.training(project, *RUN, *layout, name="fsdp") as run:
        run.until("^step ")
        assert cluster.working() == cluster.hosts
        run.ends_with(0)
    assert_same_training(project / "fsdp", project / "alone")
    assert_rewards(samples(project / "fsdp"), direct)


def test_a_megatron_pipeline_on_two_hosts_with_a_replica_that_spans_two_others(cluster, judged):
    project, _ = judged
    pipeline = ["actor.backend=megatron", "actor.devices=2", "actor.parallel.pipeline=2"]
    replica = ["cluster.colocate=false", "rollout.devices=1"]
    # The command needn't run on the head.
    cluster.train(project, *RUN, *pipeline, *replica, name="megatron", on=2)
    assert_same_training(project / "megatron", project / "alone")
