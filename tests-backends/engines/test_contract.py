"""What every engine must do, under every layout, against plain transformers on one unpadded sequence at a time.

A backend joins by adding rows to the tables below. Checks run inside the ranks, so each rank's results are checked.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import megatron_layouts
import ranks
import tiny
import veomni_layouts
from rl_config import EngineConfig, ModelConfig, OptimizerConfig, ParallelConfig
from rl_controller import Batch
from rl_engines import EngineRegistry
from rl_engines.value_head import initial_value_head

LANGUAGE, VALUE = "language_model", "value_model"
TEMPERATURE = 0.6
# An epsilon this large keeps Adam from turning rounding errors in tiny gradients into whole steps.
ADAM = OptimizerConfig(lr=1e-2, weight_decay=0.1, beta1=0.8, beta2=0.9, eps=1e-3, max_grad_norm=0.5)


@dataclass
class Layout:
    backend: str
    devices: int
    family: str = "llama"
    parallel: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    heads: Sequence[str] = (LANGUAGE, VALUE)

    def __post_init__(self):
        sizes = [f"{name}={value}" for name, value in {**self.parallel, **self.options}.items()]
        self.name = "-".join([self.backend, str(self.devices), self.family, *sizes])

    @property
    def path(self):
        return tiny.model_path(self.family)

    def engine(self, head, dtype="float32", trainable=True, **settings):
        config = EngineConfig(
            backend=self.backend,
            devices=self.devices,
            parallel=ParallelConfig(**self.parallel),
            options=self.options,
            optimizer=ADAM,
            **{"max_tokens_per_micro_batch": 48, **settings},
        )
        model = ModelConfig(path=self.path, dtype=dtype)
        return EngineRegistry.new(head, model, config, tiny.device(), trainable=trainable)

    def run(self, function):
        assert self.path  # Written once, before the fork.
        return ranks.run(self.devices, function)


def fsdp(devices, family="llama", sequence=1, heads=(LANGUAGE, VALUE), **options):
    return Layout("fsdp", devices, family, {"sequence": sequence} if sequence > 1 else {}, options, heads)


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


def over(table):
    cases = []
    for row in table:
        layouts = row if isinstance(row, tuple) else (row,)
        name = "+".join(layout.name for layout in layouts)
        marks = [getattr(pytest.mark, backend) for backend in {layout.backend for layout in layouts}]
        cases += [pytest.param(row, head, id=f"{name}-{head}", marks=marks) for head in layouts[0].heads]
    return pytest.mark.parametrize(("layout", "head"), cases)


class Reference:
    def __init__(self, path, head):
        self.model, self.head = tiny.reference(path), head
        self.weights = dict(self.model.named_parameters())
        if head == VALUE:
            self.weights.pop("lm_head.weight", None)
            self.weights |= {
                n: x.requires_grad_() for n, x in initial_value_head(self.model.lm_head.in_features).items()
            }
        settings = {"lr": ADAM.lr, "weight_decay": ADAM.weight_decay, "eps": ADAM.eps}
        self.adam = torch.optim.AdamW(self.weights.values(), betas=(ADAM.beta1, ADAM.beta2), **settings)

    def scores(self, batch):
        pairs = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
        rows = [self._row(prompt.tolist(), response.tolist()) for prompt, response in pairs]
        return torch.cat(rows, dim=1) * batch.flat("loss_mask")

    def _row(self, prompt, response):
        if self.head == VALUE:
            hidden = self.model.base_model(torch.tensor([prompt + response]))[0][0, len(prompt) - 1 : -1]
            return self.weights["score.weight"] @ hidden.T + self.weights["score.bias"]
        full = tiny.distributions(self.model, prompt, response, TEMPERATURE)
        return torch.stack([full[range(len(response)), response], -(full.exp() * full).sum(-1)])

    def backward(self, batch):
        total(self.scores(batch), batch).backward()

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), ADAM.max_grad_norm).item()
        self.adam.step()
        self.adam.zero_grad()
        return norm

    def train(self, *seeds):
        return [self.backward(tiny.uneven_batch(seed)) or self.step() for seed in seeds]


def total(scores, batch):
    """Each sequence's sum is squared, so a loss that saw only part of a sequence would be wrong."""
    weighted = scores.sum(0) * batch.flat("weight")
    return weighted.sum() + sum(0.01 * row.sum() ** 2 for row in weighted.split(batch.lengths("response_ids")))


def stacked(outputs):
    return outputs.values[None] if outputs.entropy is None else torch.stack([outputs.logprobs, outputs.entropy])


def loss(outputs, batch):
    return total(stacked(outputs), batch), {"rows": len(batch)}


def settings(head):
    return {"temperature": TEMPERATURE, "entropy": True} if head == LANGUAGE else {}


def share(engine, batch):
    return batch.chunk(engine.data_parallel.size)[engine.data_parallel.rank]


def backward(engine, head, seed):
    return engine.forward_backward(share(engine, tiny.uneven_batch(seed)), loss, **settings(head))


def train(engine, head, *seeds):
    return [backward(engine, head, seed) and engine.optimizer_step() for seed in seeds]


def assert_outputs(engine, reference, own):
    actual = stacked(engine.forward(own, **settings(reference.head)))
    if len(own):
        torch.testing.assert_close(actual, reference.scores(own), atol=1e-4, rtol=0)
    else:
        assert actual.numel() == 0


def assert_gradients(engine, reference):
    actual = dict(engine.named_gradients())
    assert actual.keys() == reference.weights.keys()
    for name, weight in reference.weights.items():
        # The floor is for weights whose true gradient is 0, such as a bias on the keys.
        assert (actual[name].cpu() - weight.grad).abs().max() <= 1e-4 * max(weight.grad.abs().max(), 0.1), name


def assert_weights(weights, reference):
    torch.testing.assert_close({name: x.cpu() for name, x in weights}, reference.weights, atol=1e-4, rtol=0)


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
def test_bfloat16_is_close_and_keeps_float32_masters(layout, head):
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

    layout.run(check)
