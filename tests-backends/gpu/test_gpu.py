"""What only a GPU can show. These fail without one, and those of NCCL without two."""

import itertools

import pytest
import torch

import tiny
from new_weights import changed, gap
from rl_controller.ray import start_ray
from rl_controller.transport import BroadcastSender, HandoffSender
from vllm_replica import replica

# Longer than a block of the prefix cache.
PROMPT = list(range(3, 43)) * 4
CACHE_BYTES = 2**32
# Sizes that the fast kernels take, and weights small enough for bfloat16 to stay close to float32.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
# Far above the rounding of bfloat16, and below the effect of stale weights, which the tests check.
BFLOAT16 = 0.25


@pytest.fixture(scope="module", autouse=True)
def on_ray():
    assert torch.cuda.is_available(), "These tests need a GPU."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        with start_ray():
            yield


def gpu_of(running, rank=0):
    """As this process numbers it."""
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    return torch.device("cuda", uuids.index(running.served.group.gpu_uuid()[rank]))


def assert_follows(running, path, sleeps=False):
    before = tiny.reference(path)
    for version in (1, 2):
        model = changed(path, version)
        if sleeps:
            running.call("sleep", False)
        assert running.sync(model.named_parameters(), version) is None
        running.call("wake")
        samples = running.sample(PROMPT, 8, temperature=0.6, top_k=20)
        assert gap(model, PROMPT, samples, 0.6) < gap(before, PROMPT, samples, 0.6) / 4
        before = model


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_the_fast_kernels_match_transformers_before_and_after_a_handoff_by_cuda_ipc(tmp_path, family):
    # Every token goes to every expert, so that rounding can't change the route.
    path = tiny.save_model(tmp_path, family, **SIZES | (EXPERTS if "moe" in family else {}))
    with replica(path, dtype="bfloat16") as running:
        assert gap(tiny.reference(path), PROMPT, running.sample(PROMPT, 8, temperature=0.6), 0.6) < BFLOAT16
        running.connect(HandoffSender(gpu_of(running), bucket_bytes=2**18))
        assert_follows(running, path, sleeps=True)


def test_sleep_frees_the_cache_and_keeps_what_it_is_told_to(tmp_path):
    path = tiny.save_model(tmp_path, **SIZES)
    with replica(path, dtype="bfloat16", cache_bytes=CACHE_BYTES) as running:
        gpu = gpu_of(running)
        running.connect(HandoffSender(gpu))
        (before,) = running.sample(PROMPT, temperature=0)
        for version, keep in enumerate((True, False, False)):
            awake = torch.cuda.mem_get_info(gpu)[0]
            running.call("sleep", keep)
            if not keep:
                assert running.sync(tiny.reference(path).named_parameters(), version) is None
            assert torch.cuda.mem_get_info(gpu)[0] - awake > 0.8 * CACHE_BYTES
            running.call("wake")
            assert running.sample(PROMPT, temperature=0)[0].ids == before.ids


def test_a_broadcast_by_nccl_reaches_a_replica_on_another_gpu(tmp_path):
    assert torch.cuda.device_count() >= 2, "NCCL needs two GPUs."
    path = tiny.save_model(tmp_path, **SIZES)
    with replica(path, dtype="bfloat16") as running:
        other = next(gpu for index in itertools.count() if (gpu := torch.device("cuda", index)) != gpu_of(running))
        running.connect(BroadcastSender("127.0.0.1", 1, other, bucket_bytes=2**18))
        assert_follows(running, path)


def test_a_replica_on_two_gpus_takes_a_handoff_and_a_broadcast_at_once(tmp_path):
    assert torch.cuda.device_count() >= 2, "NCCL needs two GPUs."
    path = tiny.save_model(tmp_path, **SIZES)
    with replica(path, dtype="bfloat16", tensor=2) as running:
        running.connect(HandoffSender(gpu_of(running)), BroadcastSender("127.0.0.1", 1, gpu_of(running)))
        assert_follows(running, path, sleeps=True)
