"""One Ray cluster of four hosts with one device each, for all tests. Each test leaves it whole."""

import pytest

import ray_hosts


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with ray_hosts.cluster(tmp_path_factory.mktemp("hosts")) as running:
        yield running


@pytest.fixture
def project(cluster):
    yield cluster.new_project()
    assert [host.tries_to_leave() for host in cluster.hosts] == [0] * len(cluster.hosts)
