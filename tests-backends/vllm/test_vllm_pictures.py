"""A vLLM replica on prompts with pictures, against plain transformers."""

import os
import signal
import time

import psutil
import pytest
import torch

import tiny
import tiny_vision
from rl_controller.ray import start_ray
from rl_controller.replicas.replica_set import ReplicaDown
from rl_controller.transport import HandoffSender
from rl_rollout import Request, SamplingParams
from vllm_replica import replica

pytestmark = pytest.mark.xdist_group("pictures")


@pytest.fixture(scope="module")
def running():
    with start_ray(), replica(tiny_vision.model_path(), max_tokens=128) as running:
        yield running


def test_logprobs_are_those_of_transformers_before_and_after_a_sync(running):
    path, prompts = tiny_vision.model_path(), tiny_vision.prompts()
    model, params = tiny_vision.reference(path).requires_grad_(False), SamplingParams(max_new_tokens=4)

    def largest_gap(history):
        gaps = []
        # One after the other, so that each meets the prefix cache of those before. The first two have equal ids.
        for ids, media, inputs in prompts:
            for sample in running.serve(*(Request(ids, params, seed, history, media=media) for seed in range(2))):
                logprobs = [0.0] * len(history) + sample.logprobs
                mask = [False] * len(history) + [True] * len(sample.ids)
                gaps.append(tiny_vision.gap(model, inputs, history + sample.ids, logprobs, mask))
        return max(gaps)

    assert largest_gap([]) < 1e-4
    assert largest_gap([5, tiny_vision.IMAGE, tiny_vision.VIDEO, 6]) < 1e-4
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.05)
    running.connect(HandoffSender(tiny.device().place))
    running.call("sleep", False)
    assert running.sync(model.named_parameters(), 1) is None
    running.call("wake")
    assert largest_gap([]) < 1e-4


def test_a_killed_actor_is_down_and_leaves_no_process(running):
    """It is here because it needs an engine of its own to end."""
    engine = psutil.Process(running.call("engine_pid"))
    # Stopped, so that it can't end by itself.
    engine.suspend()
    os.kill(engine.ppid(), signal.SIGKILL)
    deadline = time.monotonic() + 60
    while engine.is_running():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    with pytest.raises(ReplicaDown):
        running.call("check_health")
