"""A cluster that can't take the run gives one message within a minute, before any worker starts."""

import re
import shutil
import time

import pytest


@pytest.fixture
def refusal(cluster, project):
    def of(*overrides, **options):
        began = time.monotonic()
        with cluster.training(project, "actor.devices=4", *overrides, **options) as run:
            (message,) = run.ends_with(2).splitlines()
        print(f"Refused after {time.monotonic() - began:.0f} s")
        assert time.monotonic() - began < 60
        return message

    return of


def test_an_unreachable_head(cluster, refusal):
    head, second, *_ = cluster.hosts
    # Only new connections, or Ray would give the host up.
    with cluster.network.cut(head, second, "tcp flags & (syn | ack) == syn"):
        message = refusal(f"cluster.address={head.address}:6379", on=1)
    assert f"cannot join the Ray cluster at {head.address}:6379" in message


def test_a_wrong_token(refusal):
    message = refusal(RAY_AUTH_TOKEN="that-of-another-cluster")
    assert "RAY_AUTH_TOKEN" in message
    assert "that-of-another-cluster" not in message


def test_a_host_with_another_version(cluster, refusal):
    (info := cluster.hosts[2].folder / "tmp/site/transformers-4.57.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: transformers\nVersion: 4.57.0\n")
    try:
        assert re.search(r"On host3 \(10.77.0.3\), transformers is 4.57.0 there and [\d.]+ here\.$", refusal())
    finally:
        shutil.rmtree(info)


def test_a_run_folder_that_each_host_has_for_itself(cluster, refusal):
    for host in cluster.hosts:
        host.run("mkdir /tmp/run")
    assert "trainer.output_dir: /tmp/run can't be seen from host2 " in refusal("trainer.output_dir=/tmp/run")


def test_a_model_that_one_host_lacks(cluster, project, refusal):
    for host in cluster.hosts[:3]:
        shutil.copytree(project / "policy", host.folder / "tmp/policy")
    assert "model.path: /tmp/policy can't be seen from host4 (10.77.0.4)." in refusal("model.path=/tmp/policy")
