"""The pass that a GPU runs, traced on whatever device there is, against plain transformers."""

import logging
import random
from dataclasses import dataclass, replace
from unittest.mock import ANY

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from rl_config import EngineConfig, LoraConfig, ModelConfig
from rl_controller.models.fast_path import FULL, Span, compiling
from rl_engines import FsdpEngine, flex, inputs
from rl_engines.micro_batches import Sequence

SIZES = {"head_dim": 16, "max_position_embeddings": 1024}
MIXED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    """A CPU traces the same graphs, and runs torch's reference for flex attention, which has a backward pass."""
    if tiny.device().kind == "cpu":
        monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
        monkeypatch.setattr(flex, "DEVICES", ("cpu",))
        monkeypatch.setattr(flex_attention, "_validate_device", lambda query, key, value: None)


@dataclass(frozen=True)
class Loss:
    traceable = True

    def inputs(self, batch):
        return {"weight": batch.flat("weight")}

    def compute(self, outputs, inputs):
        return (outputs.logprobs * inputs["weight"]).sum(), {"sum": outputs.logprobs.sum()}

    def __call__(self, outputs, batch):
        return self.compute(outputs, self.inputs(batch))


def random_rows(seed, longest=150):
    rng, texts = random.Random(seed), [[]]
    for _ in range(7):
        earlier = rng.choice(texts)
        texts.append(earlier[: rng.randint(len(earlier) // 2, 2 * longest)] + tiny.random_ids(rng, 2, longest))
    return [(text[: (cut := rng.randint(1, len(text) - 1))], text[cut:]) for text in rng.choices(texts[1:], k=9)]


def engine_for(path, lora=0, **options):
    model = ModelConfig(path=path, dtype="float32", lora=LoraConfig(rank=lora))
    return FsdpEngine(model, EngineConfig(options={"compile": True, **options}), tiny.device())


def graphs(engine):
    """How many graphs each part has that is in use."""
    kernels, layers = engine._kernels, engine._layers
    parts = {"whole": layers.whole, "before": layers.before, "after": layers.after, "attention": kernels.attention}
    parts |= {"head": kernels.logits.scores.compiled, "gradient": kernels.logits.gradient.compiled}
    parts |= {"loss": kernels.loss.compiled}
    return {name: part.graphs for name, part in parts.items() if part.active and part.graphs}


def assert_equal(engine, path, budgets):
    batch, model = tiny.weighted_batch(rows := random_rows(0), random.Random(0)), tiny.reference(path)
    logprobs = torch.cat([tiny.logprobs(model, *row) for row in rows]) * batch.flat("loss_mask")
    (logprobs @ batch.flat("weight")).backward()
    for budget in budgets:
        engine.max_tokens_per_micro_batch = budget
        assert engine.forward_backward(batch, Loss())["sum"] == pytest.approx(logprobs.sum().item(), rel=1e-5)
        for name, gradient in engine.named_gradients():
            expected = model.get_parameter(name).grad
            assert (gradient.cpu() - expected).abs().max() <= 1e-4 * max(expected.abs().max(), 0.1), name
        engine.optimizer_step(lr=0.0)


def warnings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING and x.name == compiling.log.name]


@pytest.mark.parametrize(
    ("family", "changes", "options", "layers"),
    [
        ("qwen3", {}, {}, {"whole": 1}),
        ("qwen2", MIXED, {"gradient_checkpointing": True}, {"whole": ANY}),
        ("qwen3-moe", {}, {"gradient_checkpointing": True}, {"before": 1, "attention": 1}),
        ("softcap", {"sliding_window": 40, "final_logit_softcapping": None}, {}, {"whole": ANY}),
        ("gpt-oss", {"sliding_window": 40}, {}, {"attention": 2}),
        ("qwen3.5", {}, {"gradient_checkpointing": True}, {"attention": 1}),
    ],
)
def test_one_graph_gives_transformers_gradients_for_every_cut(
    tmp_path, caplog, monkeypatch, family, changes, options, layers
):
    monkeypatch.setattr("rl_engines.logits._TRIED_ROWS", 20)
    path = tiny.save_model(tmp_path, family, **SIZES, **changes)
    engine = engine_for(path, head_chunk_tokens=200, **options)
    assert_equal(engine, path, budgets=[10_000])
    first = graphs(engine)
    assert_equal(engine, path, budgets=[1, 500])
    assert not warnings(caplog)
    assert graphs(engine) == first == {**layers, "head": 1, "gradient": 1, "loss": 1}


def test_a_wrong_mask_gives_way_to_the_trees_own_attention(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(flex.FlexTree, "mask", lambda tree, span: None)
    monkeypatch.setattr(compiling, "BACKEND", "eager")
    engine = engine_for(path := tiny.save_model(tmp_path, **SIZES))
    assert_equal(engine, path, budgets=[10_000])
    assert [line.split(" without")[0] for line in warnings(caplog)] == [
        "Running the training layer",
        "Running the training attention",
    ]


def test_the_trial_crosses_a_window_that_is_longer_than_its_tokens(tmp_path, caplog, monkeypatch):
    mask = flex.FlexTree.mask

    def without_window(tree, span):
        tree._firsts[span] = torch.zeros_like(tree._depths)
        return mask(tree, span)

    monkeypatch.setattr(flex.FlexTree, "mask", without_window)
    monkeypatch.setattr(compiling, "BACKEND", "eager")
    engine_for(tiny.save_model(tmp_path, "sliding-window", **SIZES, sliding_window=1000, num_hidden_layers=1))
    (line,) = warnings(caplog)
    assert line.endswith("its results differ from the model's own.")


def test_a_missing_compiler_takes_one_line(tmp_path, caplog, monkeypatch):
    def missing(graph, inputs):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(compiling, "BACKEND", missing)
    engine = engine_for(path := tiny.save_model(tmp_path, **SIZES))
    assert_equal(engine, path, budgets=[10_000])
    assert len(warnings(caplog)) == 1


def test_a_tiny_model_is_not_compiled():
    assert not FsdpEngine(ModelConfig(path=tiny.model_path()), device=tiny.device())._kernels.enabled


@pytest.mark.parametrize("span", [FULL, Span(1), Span(100), Span(300), Span(200, chunked=True)])
@pytest.mark.parametrize("seed", range(5))
def test_the_mask_and_its_block_lists_equal_a_dense_mask(seed, span):
    own = inputs.packed([Sequence.of(*row) for row in random_rows(seed, 400)], flex.BLOCK, flex.SHORTEST)
    count, real = own.ids.shape[1], max(int(path.max()) for path in own.places.values()) + 1
    dense = torch.zeros(count, count, dtype=torch.bool)
    for path in [*own.places.values(), torch.arange(real, count)]:
        sees = torch.ones(len(path), len(path)).tril().triu(1 - (span.size or count)).bool()
        if span.chunked:
            sees &= (chunks := torch.arange(len(path)) // span.size)[:, None] == chunks
        dense[path[:, None], path] |= sees

    mask, index = (
        flex.FlexTree(own.keywords["attention"], [span], torch.device("cpu")).mask(span),
        torch.arange(count),
    )
    assert torch.equal(mask.mask_mod(0, 0, index[:, None], index), dense)

    def listed(counts, indices):
        kept = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        return torch.zeros_like(kept).scatter(1, indices[0, 0].long(), kept)

    blocks = dense.view(count // flex.BLOCK, flex.BLOCK, -1, flex.BLOCK)
    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(listed(mask.q_num_blocks, mask.q_indices), partial.T)
    assert torch.equal(listed(mask.full_q_num_blocks, mask.full_q_indices), full.T)
    assert torch.equal(full, blocks.all((1, 3)))
    assert not (partial & full).any()
    # A window is judged by a block's least and greatest depth, so a few blocks are listed that it hides.
    assert ((partial | full) >= blocks.any((1, 3))).all()
    assert span.size or torch.equal(partial | full, blocks.any((1, 3)))


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("llama", 2), ("sliding-window", 0), ("qwen3.5", 0)])
def test_the_host_neither_reads_nor_waits_between_micro_batches(family, lora):
    """On the meta device any read raises. The first is that of the metrics, after the last backward pass.

    It builds the block lists, but has a stand-in for flex attention, which runs only compiled and so can't read.
    """
    engine, meta = engine_for(tiny.model_path(family), lora, compile=False), torch.device("meta")
    engine.max_tokens_per_micro_batch = 30
    engine._device = engine.model.device = replace(engine._device, place=meta)
    engine.model.module.to(meta)
    engine._kernels._place, engine._kernels.attention.active = meta, True
    engine._kernels._attend = lambda tree, layer, query, key, value, *_: query * key.sum() * value.sum()
    finished, waits = [], []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function is torch.ops.aten._to_copy.default and result.device != arguments[0].device:
                waits.append(not keywords.get("non_blocking"))
            return result

    def loss(outputs, batch):
        outputs.logprobs.register_hook(lambda _: finished.append(len(batch)))
        return Loss()(outputs, batch)

    batch = tiny.uneven_batch(0)
    with pytest.raises(RuntimeError, match="meta tensors") as error, Copies():
        engine.forward_backward(batch, loss)
    assert "_run" not in [entry.name for entry in error.traceback]
    assert len(finished) > 3
    assert sum(finished) == len(batch)
    assert waits
    assert not any(waits)
