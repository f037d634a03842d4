"""What sharding costs each rank, and how it fails."""

import ctypes
import os
import random
import shutil
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import ranks
import tiny
from rl_config import ClusterConfig, ConfigError, EngineConfig, ModelConfig, ParallelConfig
from rl_controller import Batch
from rl_controller.models import Device, load_info
from rl_engines import FsdpEngine

pytestmark = pytest.mark.fsdp

WIDE = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 24, "initializer_range": 0.02}


@pytest.fixture
def path():
    return tiny.model_path()


def configured(sequence=1, **settings):
    return EngineConfig(devices=int(os.environ["WORLD_SIZE"]), parallel=ParallelConfig(sequence=sequence), **settings)


def build(path, device=None, **settings):
    device = device or Device.select(ClusterConfig(device="cpu"))
    return FsdpEngine(ModelConfig(path=str(path), dtype="float32"), configured(**settings), device)


def likelihood(outputs, batch):
    return -outputs.logprobs.sum(), {}


def distinct_rows(count, length):
    return Batch.from_dict({"prompt_ids": [[3 + row] for row in range(count)], "response_ids": [[5] * length] * count})


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.append((function.__name__, getattr(result, "shape", None)))
        return result

    def shapes(self, name):
        return [shape for seen, shape in self.seen if seen.startswith(name)]


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`. Unlike resident memory, it doesn't depend on what the process has freed before."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split())


def peak_growth(action):
    mallinfo, done = ctypes.CDLL(None).mallinfo2, threading.Event()
    mallinfo.restype = Heap
    heaps = [mallinfo()]

    def watch():
        while not done.wait(0.005):
            heaps.append(mallinfo())

    threading.Thread(target=watch, daemon=True).start()
    action()
    done.set()
    sizes = [heap.mapped + heap.used for heap in heaps]
    return max(sizes) - sizes[0]


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"intermediate_size": 1536}), ("qwen3-moe", {"moe_intermediate_size": 384})]
)
def test_no_rank_holds_the_whole_model_while_loading(tmp_path, family, sizes):
    # Stored in bfloat16, so that a float32 model can't be a view of its file.
    tiny.save_model(tmp_path, family, dtype="bfloat16", **WIDE, **sizes)
    whole = 4 * load_info(ModelConfig(path=str(tmp_path))).parameters

    def share():
        return peak_growth(lambda: build(tmp_path)) / whole

    assert ranks.run(1, share)[0] > 1
    # Half of the model, and the few layers that are gathered for the checks at load.
    assert ranks.run(2, share) == pytest.approx([0.65, 0.65], abs=0.2)


def test_offloading_empties_the_storage_and_each_call_brings_back_only_what_it_needs(path, tmp_path):
    def check():
        engine = build(path)

        def present():
            states = [x for state in engine._optimizer._adam.state.values() for x in state.values() if x.ndim]
            weights = [x.to_local() for x in engine._weights.model.module.parameters()]
            return [{x.untyped_storage().nbytes() > 0 for x in tensors} for tensors in (weights, states)]

        for _ in range(2):
            engine.forward_backward(distinct_rows(1, 3), likelihood)
            engine.optimizer_step()
            assert present() == [{True}, {True}]
            engine.offload(weights=False, optimizer=True)
            assert present() == [{True}, {False}]
            engine.offload(weights=True, optimizer=False)
            engine.save(tmp_path)
            list(engine.named_weights())
            assert present() == [{False}, {False}]
            engine.forward_backward(distinct_rows(1, 3), likelihood)
            assert present() == [{True}, {False}]

    ranks.run(2, check)


def test_ranks_with_less_work_cut_it_more_finely(path):
    def sizes():
        engine, seen = build(path, max_tokens_per_micro_batch=40), []
        batch = distinct_rows(*[(9, 10), (6, 5), (1, 5)][engine.data_parallel.rank])
        engine.forward_backward(batch, lambda outputs, rows: seen.append(len(rows)) or likelihood(outputs, rows))
        return seen

    assert ranks.run(3, sizes) == [[3, 3, 3], [2, 2, 2], [1]]


def test_no_layer_returns_a_view_of_which_fsdp_would_warn():
    paths = [tiny.model_path(family) for family in ("llama", "qwen3-moe", "softcap", "gpt2")]

    def rank():
        warnings.filterwarnings("error", ".*returned a view tensor")
        return [build(path).forward_backward(distinct_rows(2, 5), likelihood) for path in paths]

    ranks.run(2, rank)


def test_copies_add_up_their_gradients_once_for_a_batch(path):
    def counts():
        engine, found = build(path, max_tokens_per_micro_batch=5, options={"shard_devices": 1}), []
        for passes in (1, 3):
            with Operations() as operations:
                engine.forward_backward(distinct_rows(passes, 5), likelihood)
            found.append(len(operations.shapes("allreduce")))
        return found

    assert ranks.run(2, counts) == [[3, 3]] * 2


def test_sequence_ranks_share_a_prompt_and_the_heads_work(path):
    rng = random.Random(0)
    batch = Batch.from_dict({"prompt_ids": [tiny.random_ids(rng, 50, 50)] * 2, "response_ids": [[3] * 6, [4] * 6]})

    def work():
        engine = build(path, sequence=2)
        with Operations() as operations:
            engine.forward(batch, entropy=True)
        return operations.shapes("embedding"), operations.shapes("_log_softmax")

    assert ranks.run(2, work) == [([(1, 30, 32)], [(6, tiny.VOCAB)])] * 2


def test_a_weight_that_only_one_rank_uses_gets_its_gradient(path, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x) if x.shape[1] != 3 else x)

    def gradients():
        engine = build(path, max_tokens_per_micro_batch=4)
        batch = Batch.concat([distinct_rows(1, 3), distinct_rows(1, 4)])
        engine.forward_backward(batch.chunk(engine.data_parallel.size)[engine.data_parallel.rank], likelihood)
        return dict(engine.named_gradients())

    torch.testing.assert_close(ranks.run(2, gradients)[0], ranks.run(1, gradients)[0], atol=1e-4, rtol=1e-4)


def test_the_budget_is_the_estimates_for_the_smallest_device(path):
    def budgets():
        devices = [Device(torch.device("cpu"), size, False) for size in (2**24, 2**25)]
        info, sizes = load_info(ModelConfig(path=path)), {"pass_tokens": 1, "response_tokens": 1}
        estimate = FsdpEngine.estimate_memory(info, configured(2), devices[0], torch.float32, **sizes)
        engine = build(path, devices[int(os.environ["RANK"])], sequence=2)
        assert engine.max_tokens_per_micro_batch == estimate.max_tokens_per_micro_batch

    ranks.run(2, budgets)


def test_a_model_that_only_the_trial_declines_is_sharded_but_not_split(path, monkeypatch):
    forward = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", lambda *args, **kwargs: forward(*args, **kwargs, novelty=3))

    def norm():
        engine = build(path)
        engine.forward_backward(
            distinct_rows(2, 4).chunk(engine.data_parallel.size)[engine.data_parallel.rank], likelihood
        )
        if dist.is_initialized():
            with pytest.raises(ConfigError, match=r"actor\.parallel\.sequence=2 .*novelty"):
                build(path, sequence=2)
        return engine.optimizer_step()

    assert ranks.run(2, norm) == pytest.approx(ranks.run(1, norm) * 2, rel=1e-5)


def test_a_fault_on_one_rank_is_raised_on_all_and_leaves_them_in_step(path, tmp_path):
    weights = load_file(f"{path}/model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    changed = torch.cat([embedding[:-1], -embedding[-1:]])
    for name, tensors in {
        "lacking": {name: x for name, x in weights.items() if name != "model.norm.weight"},
        "twice": {**weights, "lm_head.weight": embedding.clone()},
        "untied": {**weights, "lm_head.weight": changed},
    }.items():
        save_file(tensors, shutil.copytree(path, tmp_path / name) / "model.safetensors")

    def check():
        rank = int(os.environ["RANK"])
        with pytest.raises(ConfigError, match=r"actor\.devices=3, but .*WORLD_SIZE=2"):
            FsdpEngine(ModelConfig(path=path), EngineConfig(devices=3))
        with pytest.raises(ConfigError, match=r"lacks 1 of the model's weights, such as model\.norm\.weight"):
            build(tmp_path / "lacking" if rank else path)
        with pytest.raises(ConfigError, match="tie_word_embeddings"):
            build(tmp_path / "untied")
        engine = build(tmp_path / "twice")
        with pytest.raises(ValueError, match="empty prompt"):
            engine.forward(Batch.from_dict({"prompt_ids": [[5] * rank], "response_ids": [[6]]}))
        with pytest.raises(NotADirectoryError):
            engine.export(tmp_path / "twice" / "config.json" / "model")
        with pytest.raises(NotADirectoryError):
            engine.save(tmp_path / "twice" / "config.json")

        engine.save(tmp_path / "saved")
        shard = max((tmp_path / "saved" / "weights").glob("*.safetensors"))
        dist.barrier()
        shard.unlink(missing_ok=True)
        with pytest.raises(ValueError, match=f"{shard.name} is missing"):
            engine.load(tmp_path / "saved")
        engine.save(tmp_path / "saved")
        engine.load(tmp_path / "saved")

    ranks.run(2, check)
