"""One vLLM replica on two of Ray's nodes, both on this machine. tests-backends/hosts puts a network between them."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import local_ray
import tiny
from listening import family, listening, speaks_zmq, zmq_admits
from new_weights import assert_opened_sampler_follows, changed, gap
from rl_config import ConfigError, ModelConfig, ParallelConfig, RolloutConfig, Serving
from rl_controller import signing
from rl_controller.replicas import ReplicaDown
from rl_controller.transport import HandoffSender
from rl_rollout.vllm.processes import check_spread
from vllm_replica import replica

pytestmark = pytest.mark.xdist_group("nodes")

PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def two_nodes():
    with local_ray.cluster([{"num_cpus": 1}] * 2):
        yield


@pytest.mark.variant
def test_an_opened_replica_of_two_stages_is_spread_over_nodes_that_hold_one_each(two_nodes):
    config = RolloutConfig(backend="vllm", parallel=ParallelConfig(pipeline=2))
    asyncio.run(assert_opened_sampler_follows(tiny.model_path(), config, None))


def test_engines_that_share_experts_follow_admit_no_stranger_and_go_down_together(two_nodes, monkeypatch):
    path = tiny.model_path("qwen3-moe")
    with replica(path, nodes=[1, 1], data=2, expert=2) as running:
        running.connect(*(HandoffSender(torch.device("cpu")) for _ in range(2)))
        running.call("sleep", False)
        assert running.sync((model := changed(path, 1)).named_parameters(), 1) is None
        running.call("wake")

        pids = running.served.group.pid()
        servers = listening(processes := family(pids))
        assert {address for address, _ in servers} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        with ThreadPoolExecutor(len(servers)) as threads:
            queues = list(itertools.compress(servers, threads.map(speaks_zmq, servers)))
        assert len(queues) >= 4  # Requests and results, and the coordinator's two.
        monkeypatch.setenv(signing.TOKEN, "another run's")
        assert not any(zmq_admits(queue) or zmq_admits(queue, signing.key_for("zmq")) for queue in queues)
        monkeypatch.setenv(signing.TOKEN, signing.drivers_token())
        assert all(zmq_admits(queue, signing.key_for("zmq")) for queue in queues)
        assert gap(model, PROMPT, running.sample(PROMPT, 8)) < 1e-4

        psutil.Process(pids[1]).children()[-1].kill()
        start = time.monotonic()
        with pytest.raises(ReplicaDown):
            running.sample(PROMPT, 8)
        assert time.monotonic() - start < 60
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(processes, 30)[1])


@pytest.mark.parametrize(
    ("counts", "parallel", "fits"),
    [
        ([8, 8], {"tensor": 8, "pipeline": 2}, True),
        ([8, 8], {"tensor": 2, "data": 8}, True),
        ([3], {"pipeline": 3}, True),
        ([6, 2], {"tensor": 8}, False),
        ([4, 4, 4], {"tensor": 2, "pipeline": 3, "data": 2}, False),
    ],
)
def test_a_spread_that_vllm_cannot_have_is_refused(counts, parallel, fits):
    serving = Serving(backend="vllm", model=ModelConfig(path="any"), parallel=ParallelConfig(**parallel), options={})
    if fits:
        check_spread(serving, counts)
    else:
        with pytest.raises(ConfigError, match=rf"rollout\.parallel: a replica has {counts[0]} \+ "):
            check_spread(serving, counts)
