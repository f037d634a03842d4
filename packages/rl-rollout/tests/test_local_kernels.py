"""What any machine can show of the decoding step for GPUs: its numbers, that it compiles, and that it is a graph."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import tiny
from rl_config import ModelConfig
from rl_controller.models import load_model
from rl_controller.models.fast_path import CAUSAL, ScanInputs, Variant, compiling
from rl_rollout import SamplingParams
from rl_rollout.local.decoders import graphed
from rl_rollout.local.decoders.layers import CompiledLayers
from rl_rollout.local.decoders.paged import PagedDecoder
from rl_rollout.local.endings import Endings
from rl_rollout.local.kernels import attention, draw, recurrence
from rl_rollout.local.routes import RouteRecorder
from rl_rollout.local.rows import Row, Waiting
from rl_rollout.local.seats import Seats
from sampling import assert_matches_transformers, mixed_requests, sample, sampler_for

# What one program may have, in KiB: an A100; an RTX 4090 or L4; an H100.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227}
TYPES = {"bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int32": "i32", "int64": "i64"}


def test_the_kernels_give_transformers_numbers():
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("local_kernel_checks.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def launches(monkeypatch):
    """Kernels aren't run, but noted with their grids and arguments."""
    noted = []

    def note(kernel, *arguments, grid, warmup, **keywords):
        noted.append((kernel, grid, dict(zip(kernel.arg_names, arguments, strict=False)) | keywords))

    monkeypatch.setattr(triton.JITFunction, "run", note)
    return noted


def compiled_for(capability, kernel, arguments):
    """As a launch would: tensors are aligned, unless the kernel says that they may not be."""
    signature, constants, aligned = {}, {}, {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + TYPES[str(value.dtype).removeprefix("torch.")]
            aligned[parameter.num,] = [] if parameter.do_not_specialize else [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    options = {name: value for name, value in arguments.items() if name.startswith("num_")}
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options)


def launch_attention(dtype, heads, key_heads, key_size, value_size, variant=CAUSAL):
    with torch.device("meta"):
        sizes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
        query, key, value = (torch.empty(64, *size, dtype=dtype) for size in sizes)
        numbers, cache = (
            torch.empty(64, dtype=torch.int32),
            SimpleNamespace(addresses=torch.empty(2, dtype=torch.int64)),
        )
    run_tokens = attention.run_tokens(heads // key_heads, key_size, dtype.itemsize)
    works = [attention.Work(*[numbers] * 5, 4, tokens) for tokens in (run_tokens, 1)]
    attention.attend(cache, query, key, value, 0.1, variant, numbers, *works)


def launch_recurrence(delta, key_heads, heads, key_size, value_size):
    with torch.device("meta"):
        address, places = torch.empty(1, dtype=torch.int64), torch.empty(64, dtype=torch.int32)
        x, weight = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(64, 8192), (8192, 4)])
        key, value = torch.empty(64, key_heads, key_size), torch.empty(64, heads, value_size, dtype=torch.bfloat16)
        gates = torch.empty(2, 64, heads)
    recurrence.convolve(address, places, x, weight, None if delta else weight[:, 0])
    recurrence.scan(address, places, ScanInputs(key, key, value, *gates, delta))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_compile_within_shared_memory(launches, capability):
    launch_attention(torch.bfloat16, 12, 2, 128, 128)
    launch_recurrence(True, 16, 32, 128, 128)
    settings = torch.empty(64, 4, dtype=torch.float64, device="meta")
    draw.draw(torch.empty(64, 151_936, dtype=torch.bfloat16, device="meta"), settings, settings[:, 0])
    # The card with the least memory also gets the widest heads, and float32.
    if capability == 89:
        launch_attention(torch.bfloat16, 16, 1, 256, 256)
        launch_attention(torch.bfloat16, 16, 16, 192, 128)
        launch_attention(torch.bfloat16, 8, 1, 512, 512, Variant(cap=50.0, sinks=torch.empty(8, device="meta")))
        launch_recurrence(False, 8, 128, 128, 64)
        launch_attention(torch.float32, 9, 3, 64, 64)
        draw.draw(torch.empty(64, 49_152, device="meta"), settings, settings[:, 0])
    assert len({kernel for kernel, _, _ in launches}) == 7
    for kernel, _, arguments in launches:
        built = compiled_for(capability, kernel, arguments)
        assert built.metadata.shared <= SHARED_MEMORY[capability] * 1024
        if kernel is attention._attend:
            # Although the cache's address is read from memory, its pages come 16 bytes at a time, and early.
            assert "cp.async.cg" in built.asm["ptx"]


class Trace(TorchDispatchMode):
    """Every operation and launch, with its sizes and numbers. A tensor from outside stands as its place in memory."""

    def __init__(self, launches):
        super().__init__()
        self.calls, self._launches, self._inside = [], launches, {}
        launches.clear()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given = tree_leaves([arguments, keywords])
        self.calls.append((operation, [self.described(x) for x in given]))
        result = operation(*arguments, **keywords or {})
        known = {id(x.untyped_storage()) for x in given if isinstance(x, torch.Tensor)}
        for made in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(made) not in known:
                self._inside[id(made)] = made
        return result

    def described(self, x):
        if not isinstance(x, torch.Tensor):
            return x
        assert x.is_meta, "A graph can't hold a tensor of the host's."
        storage = x.untyped_storage()
        return "new" if id(storage) in self._inside else storage, x.storage_offset(), x.shape, x.stride(), x.dtype

    def whole(self):
        kernels = [(kernel, grid, [*map(self.described, given.values())]) for kernel, grid, given in self._launches]
        return self.calls + kernels


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3", 8),
        ("qwen3-moe", 8),
        ("gpt2", 8),
        ("gemma4", 16),
        ("gpt-oss", 8),
        ("qwen3.5", 6),
        ("nemotron-h", 8),
        ("mamba2", 4),
    ],
)
def test_a_step_reads_nothing_back_and_is_the_same_whatever_its_rows(monkeypatch, launches, family, kernels):
    """A read by the host raises on meta tensors. Equal traces mean that one step's graph can stand for all."""
    model = load_model(ModelConfig(path=tiny.model_path(family), dtype="bfloat16"), tiny.device())
    recorder = RouteRecorder(model) if family == "qwen3-moe" else None
    model.module.to("meta")
    model.device = replace(model.device, place=torch.device("meta"))
    traces, run = [], graphed.Step.run

    def traced(step):
        with Trace(launches) as trace:
            run(step)
        traces.append(trace.whole())

    def drawn(tokens, logprobs):
        return SimpleNamespace(result=lambda: (np.full(tokens.shape, 5), np.zeros(tokens.shape, np.float32)))

    monkeypatch.setattr(graphed.Step, "run", traced)
    monkeypatch.setattr("rl_rollout.local.decoders.runner.Drawn", drawn)
    monkeypatch.setattr(graphed.GraphRunner, "_note", lambda *_: None)
    runner = graphed.GraphRunner(model, max_rows=8, compiles=False, recorder=recorder)
    for shapes in ([(3, 9), (3, 2)], [(40, 3), (1, 10), (150, 2), (150, 1)]):
        waiting, decoder = Waiting(), PagedDecoder(runner, Seats(Endings(tiny.VOCAB, frozenset(), None)), 2**20)
        for length, limit in shapes:
            waiting.add(Row((7,) * length, (), SamplingParams(top_k=length), limit))
        with torch.inference_mode():
            while waiting.first() or decoder.seats:
                decoder.advance(waiting)
            runner.release()
    assert len(traces) == 9 + 10
    assert all(trace == traces[0] for trace in traces)
    assert sum(isinstance(call[0], triton.JITFunction) for call in traces[0]) == kernels + 2


def test_buckets_are_few_and_waste_little():
    assert len({graphed.bucket_of(rows) for rows in range(1, 513)}) == 20
    assert all(rows <= graphed.bucket_of(rows) <= max(rows + 7, 1.25 * rows) for rows in range(1, 4097))


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_layer_traces_whole_and_once_for_all_layers_and_row_counts(monkeypatch, family):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    path = tiny.model_path(family)
    local, counts = sampler_for(path, on_cpu=True), set()
    layers, decode = CompiledLayers(local.model, enabled=True), local._runner._decode

    def in_compiled_layers(burst, ids):
        # A bucket has 8 rows or more. torch would compile once more for a single one.
        if len(ids) == 1:
            return decode(burst, ids)
        counts.add(len(ids))
        with layers.active():
            return decode(burst, ids)

    monkeypatch.setattr(local._runner, "_decode", in_compiled_layers)
    monkeypatch.setattr(local._runner, "prepare", lambda *_: None)
    assert_matches_transformers(path, mixed_requests(), sample(local, mixed_requests()))
    assert (layers.function.active, layers.function.graphs) == (True, 1)
    assert len(counts) > 5
    assert not any("forward" in vars(module) for module in local.model.module.modules())
