"""What every engine must do, under every layout, against plain transformers on one unpadded sequence at a time.

A backend joins by adding rows to the tables below. Checks run inside the ranks, so each rank's results are checked.
"""

import math
import random

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import megatron_layouts
import ranks
import tiny
import veomni_layouts
from engine_contract import (
    ADAM,
    LANGUAGE,
    VALUE,
    Layout,
    Reference,
    assert_gradients,
    assert_outputs,
    assert_weights,
    backward,
    fsdp,
    loss,
    over,
    settings,
    share,
    stacked,
    total,
    train,
)
from rl_config import ModelConfig
from rl_controller import Batch
from rl_engines import EngineRegistry

# Outputs, gradients and steps are checked for each of these.
LAYOUTS = [
    fsdp(1),
    fsdp(2, head_chunk_tokens=7),
    fsdp(3, "qwen3-moe"),
    fsdp(2, "odd-heads", sequence=2, gradient_checkpointing=True),
    fsdp(4, "qwen2", sequence=2),
    fsdp(4, shard_devices=2),
    fsdp(2, "softcap", head_chunk_tokens=7, gradient_checkpointing=True),
    fsdp(4, "qwen3", sequence=4, heads=[LANGUAGE]),
    fsdp(2, "logit-scale", sequence=2, head_chunk_tokens=7, heads=[LANGUAGE]),
    fsdp(2, "gpt2", shard_devices=1, heads=[LANGUAGE]),
    fsdp(2, "sliding-window", sequence=2, gradient_checkpointing=True, heads=[LANGUAGE]),
    fsdp(2, compile=True, heads=[LANGUAGE]),
    fsdp(2, "qwen2", sequence=2, compile=True, heads=[VALUE]),
    fsdp(2, "recurrent", heads=[VALUE]),
]
# These go through everything else.
MAIN_LAYOUTS = [
    fsdp(1),
    fsdp(2, heads=[VALUE]),
    fsdp(3, "qwen3-moe", heads=[LANGUAGE]),
    fsdp(4, sequence=2, shard_devices=2, heads=[LANGUAGE]),
]
# What the first saves, each of the others loads.
RESUMES = [
    (fsdp(2), fsdp(1), fsdp(3)),
    (fsdp(1, "qwen3-moe", heads=[LANGUAGE]), fsdp(3, "qwen3-moe")),
    (fsdp(4, "stored-buffer", shard_devices=2, heads=[LANGUAGE]), fsdp(2, "stored-buffer", sequence=2)),
]
for other in (megatron_layouts, veomni_layouts):
    LAYOUTS += [Layout(*row) for row in other.LAYOUTS]
    MAIN_LAYOUTS += [Layout(*row) for row in other.MAIN_LAYOUTS]
    RESUMES += [tuple(Layout(*row) for row in rows) for rows in other.RESUMES]


@over(LAYOUTS)
def test_outputs_gradients_and_steps_equal_transformers(layout, head):
    def check():
        engine, reference, rng = layout.engine(head), Reference(layout.path, head), random.Random(0)
        rank, size = engine.data_parallel.rank, engine.data_parallel.size
        long = tiny.weighted_batch([(tiny.random_ids(rng, 9, 9), tiny.random_ids(rng, 30, 35)) for _ in range(6)], rng)
        short = tiny.weighted_batch([([5], [6, 7])], rng)
        unscored = short.with_tokens(loss_mask=torch.zeros(2, dtype=torch.bool))
        # The gradient adds up over the calls. Ranks without a share get a batch that doesn't even have columns.
        for shares in (tiny.uneven_batch(0).chunk(size), [long, short][:size], [short], [unscored, short][:size]):
            own = shares[rank] if rank < len(shares) else Batch()
            assert_outputs(engine, reference, own)
            metrics = engine.forward_backward(own, loss, **settings(head))
            wanted = {"loss": total(reference.scores(own), own).item(), "rows": len(own)} if len(own) else {"loss": 0}
            assert not engine.data_parallel.collects or metrics == pytest.approx(wanted, rel=1e-4, abs=1e-3)
            reference.backward(Batch.concat(shares))
            assert_gradients(engine, reference)

        # A forward pass just before a step must leave nothing behind that the step makes stale.
        assert_outputs(engine, reference, share(engine, short))
        norms = [engine.optimizer_step(), *train(engine, head, 1)]
        assert norms == pytest.approx([reference.step(), *reference.train(1)], rel=1e-4)
        assert min(norms) > ADAM.max_grad_norm
        assert_weights(engine.named_weights(), reference)
        return engine.data_parallel, norms

    places, norms = zip(*layout.run(check), strict=True)
    assert sorted(place.rank for place in places if place.collects) == list(range(places[0].size))
    assert all(own == norms[0] for own in norms)


@over(MAIN_LAYOUTS)
def test_no_rank_steps_without_rows_or_when_one_has_a_gradient_that_is_not_finite(layout, head):
    def check():
        engine, reference = layout.engine(head), Reference(layout.path, head)
        train(engine, head, 1)
        assert engine.forward_backward(Batch(), loss, **settings(head)) == {"loss": 0}
        assert engine.optimizer_step() == 0
        scale = torch.inf if engine.data_parallel.rank == engine.data_parallel.size - 1 else 1
        own = share(engine, tiny.uneven_batch(0))
        engine.forward_backward(own, lambda outputs, _: (stacked(outputs).sum() * scale, {}), **settings(head))
        assert not math.isfinite(engine.optimizer_step())
        assert train(engine, head, 2) == pytest.approx(reference.train(1, 2)[1:], rel=1e-4)
        assert_weights(engine.named_weights(), reference)

    layout.run(check)


@over(MAIN_LAYOUTS)
def test_a_fixed_micro_batch_size_counts_the_sequences_on_all_devices(layout, head):
    def check():
        shares = layout.devices // math.prod(size for name, size in layout.parallel.items() if name != "expert")
        engine = layout.engine(head, micro_batch_size=2 * shares, max_tokens_per_micro_batch=None)
        reference, batch, sizes = Reference(layout.path, head), tiny.uneven_batch(0), []
        engine.forward_backward(share(engine, batch), lambda o, b: sizes.append(len(b)) or loss(o, b), **settings(head))
        assert not engine.data_parallel.collects or sizes == [2] * (len(batch) // 2 // shares)
        reference.backward(batch)
        assert_gradients(engine, reference)

    layout.run(check)


@over(RESUMES)
def test_another_layout_goes_on_from_a_checkpoint(layout, head, tmp_path):
    first, *others = layout

    def save():
        engine = first.engine(head)
        engine.save(tmp_path / "untrained")
        train(engine, head, 1, 2)
        engine.save(tmp_path / "trained")

    def resume(other):
        engine, reference = other.engine(head), Reference(other.path, head)
        engine.load(tmp_path / "trained")
        assert train(engine, head, 3) == pytest.approx(reference.train(1, 2, 3)[2:], rel=1e-4)
        assert_weights(engine.named_weights(), reference)

        engine.load(tmp_path / "untrained")
        reference = Reference(other.path, head)
        assert train(engine, head, 3) == pytest.approx(reference.train(3), rel=1e-4)
        assert_weights(engine.named_weights(), reference)

    first.run(save)
    assert {file.suffix for file in tmp_path.rglob("*") if file.is_file()} == {".safetensors", ".json"}
    for other in others:
        other.run(lambda other=other: resume(other))


@over([*MAIN_LAYOUTS, fsdp(2, "stored-buffer", heads=[LANGUAGE])])
def test_exports_load_in_transformers(layout, head, tmp_path):
    def write():
        engine = layout.engine(head)
        train(engine, head, 1)
        engine.export(tmp_path / "live")
        engine.save(tmp_path / "checkpoint")

    def keys(folder):
        with safe_open(f"{folder}/model.safetensors", "pt") as file:
            return {key for key in file.keys() if head == LANGUAGE or key.startswith("model.")}  # noqa: SIM118

    def read():
        (tmp_path / "checkpoint" / "optimizer").rename(tmp_path / "elsewhere")
        engine_class = EngineRegistry.get_engine_cls(head, layout.backend, "cpu")
        engine_class.export_checkpoint(ModelConfig(path=layout.path), tmp_path / "checkpoint", tmp_path / "saved")
        reference = Reference(layout.path, head)
        reference.train(1)
        for folder in (tmp_path / "live", tmp_path / "saved"):
            kind = AutoModelForCausalLM if head == LANGUAGE else AutoModelForTokenClassification
            model, report = kind.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values())
            assert_weights(model.named_parameters(), reference)
            torch.testing.assert_close(dict(model.named_buffers()), dict(reference.model.named_buffers()))
            assert keys(folder) == keys(layout.path)

    layout.run(write)
    ranks.run(1, read)


@over(MAIN_LAYOUTS)
def test_offloading_between_any_two_calls_changes_nothing(layout, head, tmp_path):
    def check():
        engine, frozen = (layout.engine(head, trainable=x, offload_weights=True) for x in (True, False))
        reference, own = Reference(layout.path, head), share(engine, tiny.uneven_batch(0))
        assert engine.model is None

        def offloaded(engine=engine):
            for _ in range(2):
                engine.offload(weights=True, optimizer=True)
            return engine

        for seed in (1, 2):
            for _ in range(2):
                backward(offloaded(), head, seed)
                reference.backward(tiny.uneven_batch(seed))
            assert_gradients(offloaded(), reference)
            assert offloaded().optimizer_step() == pytest.approx(reference.step(), rel=1e-4)
        offloaded().save(tmp_path)
        train(engine, head, 4)
        offloaded().load(tmp_path)
        offloaded().reload()
        engine.reload()
        assert train(engine, head, 3) == pytest.approx(reference.train(3), rel=1e-4)
        assert_weights(offloaded().named_weights(), reference)
        for _ in range(2):
            assert_outputs(offloaded(frozen), Reference(layout.path, head), own)

    layout.run(check)


@over(MAIN_LAYOUTS)
def test_bfloat16_is_close_and_keeps_float32_masters(layout, head, tmp_path):
    def distance(actual, wanted):
        actual, wanted = (torch.cat([x.cpu().flatten() for x in tensors]) for tensors in (actual, wanted))
        assert actual.dtype == torch.float32
        return (actual - wanted).norm() / wanted.norm()

    def check():
        engine, frozen = (layout.engine(head, "bfloat16", trainable) for trainable in (True, False))
        reference, own = Reference(layout.path, head), share(engine, tiny.uneven_batch(0))
        outputs = stacked(engine.forward(own, **settings(head)))
        assert 1e-4 < distance(outputs, reference.scores(own)) < 0.1
        torch.testing.assert_close(stacked(frozen.forward(own, **settings(head))), outputs)
        backward(engine, head, 0)
        reference.backward(tiny.uneven_batch(0))
        gradients = dict(engine.named_gradients())
        assert distance(gradients.values(), [reference.weights[name].grad for name in gradients]) < 0.2

        engine.optimizer_step(lr=1e-6)
        masters = dict(engine.named_weights())
        assert 0 < distance(masters.values(), [reference.weights[name] for name in masters]) < 1e-5
        for name, weight in engine.named_weights(master=False):
            wanted = masters[name] if name.startswith("score.") else masters[name].bfloat16()
            torch.testing.assert_close(weight, wanted, atol=0, rtol=0)
        engine.export(tmp_path, master=False)

    layout.run(check)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.get_slice("model.norm.weight").get_dtype() == "BF16"
