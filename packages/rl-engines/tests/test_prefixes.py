"""Whatever prefix rows have in common is computed once, and the result is that of plain transformers."""

import random

import pytest
import torch

import tiny
from rl_config import EngineConfig, ModelConfig
from rl_controller import Batch
from rl_controller.models.fast_path import FULL, Span, Variant, products
from rl_controller.models.fast_path.attention import attend_by_kernel
from rl_controller.models.fast_path.lean import LeanLayer
from rl_engines import FsdpEngine, tiles
from rl_engines.inputs import packed
from rl_engines.micro_batches import Sequence


def engine_and_passes(budget=None, family="llama"):
    config = EngineConfig(max_tokens_per_micro_batch=budget)
    engine, passes = FsdpEngine(ModelConfig(path=tiny.model_path(family), dtype="float32"), config, tiny.device()), []
    engine.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel()))
    return engine, passes


def assert_equal(engine, rows, family="llama"):
    model = tiny.reference(tiny.model_path(family))
    pairs = ((tiny.distributions(model, prompt, response, 1.0), response) for prompt, response in rows)
    wanted = torch.cat([full[range(len(response)), response] for full, response in pairs])
    weights = torch.linspace(-1, 2, len(wanted))
    (wanted @ weights).backward()
    columns = {"prompt_ids": [prompt for prompt, _ in rows], "response_ids": [response for _, response in rows]}
    batch = Batch.from_dict(columns).with_tokens(weight=weights, wanted=wanted.detach())

    def loss(outputs, own):
        torch.testing.assert_close(outputs.logprobs, own.flat("wanted"), atol=1e-4, rtol=0)
        return outputs.logprobs @ own.flat("weight"), {}

    engine.forward_backward(batch, loss)
    for name, gradient in engine.named_gradients():
        expected = model.get_parameter(name).grad
        assert (gradient.cpu() - expected).abs().max() <= 1e-4 * expected.abs().max(), name


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "nemotron-h", "gpt-oss"])
def test_a_system_prompt_and_earlier_turns_are_computed_once(family):
    rng = random.Random(0)
    system, turn = tiny.random_ids(rng, 60, 60), tiny.random_ids(rng, 20, 20)
    rows = [([*system, question], [answer, 5, 6]) for question in (7, 8) for answer in (9, 10)]
    # An agent's next call has the first as its prompt, and two of its episodes go on alike for a while.
    rows += [([*system, 7, 9, 5, 11], [*turn, last, 5]) for last in (12, 13)]
    engine, passes = engine_and_passes(family=family)
    assert_equal(engine, rows, family)
    assert passes == [60 + 2 * (1 + 2 * 2) + 1 + 20 + 2]


def random_tree(rng):
    texts = [[]]
    for _ in range(12):
        texts.append((earlier := rng.choice(texts))[: rng.randint(len(earlier) // 2, 60)] + tiny.random_ids(rng, 2, 30))
    return [(text[: (cut := rng.randint(1, len(text) - 1))], text[cut:]) for text in rng.choices(texts[1:], k=16)]


@pytest.mark.parametrize(("seed", "family"), [*enumerate(["llama"] * 8 + ["qwen3.5", "bamba", "lfm2", "llama4"])])
def test_random_trees_equal_transformers_within_the_budget(seed, family):
    rows = random_tree(rng := random.Random(seed))
    engine, passes = engine_and_passes(budget := rng.randint(90, 300), family)
    assert_equal(engine, rows, family)
    assert max(passes) <= budget


@pytest.mark.parametrize("attend", [products.attend_by_products, attend_by_kernel])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (11, 11), (11, 30), (1, 9)])
def test_both_attentions_equal_a_dense_one(monkeypatch, attend, queries, keys):
    monkeypatch.setattr(products, "_QUERIES", 4)
    monkeypatch.setattr(products, "_SCORES", 300)
    torch.manual_seed(0)
    inputs = [torch.randn(3, *shape, requires_grad=True) for shape in [(queries, 6, 8), (keys, 2, 8), (keys, 2, 16)]]
    key, value = (x.repeat_interleave(3, dim=2) for x in inputs[1:])
    hidden = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", inputs[0], key).masked_fill(hidden, -torch.inf)
    wanted = torch.einsum("bhqk,bkhd->bqhd", (0.3 * scores).softmax(-1), value)
    actual, gradient = attend(*(x.to(tiny.device().place) for x in inputs), 0.3).cpu(), torch.randn_like(wanted)
    torch.testing.assert_close(actual, wanted)
    if attend is attend_by_kernel:
        torch.testing.assert_close(*(torch.autograd.grad(output, inputs, gradient) for output in (actual, wanted)))


@pytest.mark.parametrize(
    ("span", "cap", "sinks"),
    [
        (FULL, None, False),
        (Span(1), None, False),
        (Span(20), None, False),
        (Span(20, chunked=True), None, False),
        (FULL, 0.7, False),
        (Span(20), None, True),
        (Span(9, chunked=True), 0.7, True),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_tiles_and_gathered_blocks_equal_a_dense_attention_for_each_sequence(monkeypatch, seed, span, cap, sinks):
    monkeypatch.setattr(products, "_QUERIES", 12)
    for name, size in {"_NARROW_QUERIES": 16, "_KEY_STEP": 8, "_KEPT": 4}.items():
        monkeypatch.setattr(tiles, name, size)
    own = packed([Sequence.of(*row) for row in random_tree(random.Random(seed))])
    tree, count = own.keywords["attention"], own.ids.shape[1]
    torch.manual_seed(seed)
    inputs = [torch.randn(count, *shape, requires_grad=True) for shape in [(6, 8), (2, 8), (2, 16)]]
    variant = Variant(span, cap, torch.randn(6, requires_grad=True) if sinks else None)
    wanted, gradient = torch.zeros(count, 6, 16), torch.randn(count, 6, 16)
    for path in own.places.values():
        query, key, value = (x[path].repeat_interleave(6 // x.shape[1], dim=1) for x in inputs)
        sees = torch.ones(len(path), len(path)).tril().triu(1 - (span.size or count)).bool()
        if span.chunked:
            sees &= (chunks := torch.arange(len(path)) // span.size)[:, None] == chunks
        scores = 0.3 * torch.einsum("qhd,khd->hqk", query, key)
        scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~sees, -torch.inf)
        if sinks:
            scores = torch.cat([scores, variant.sinks[:, None, None].expand(-1, len(path), 1)], -1)
        wanted[path] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(path)], value)
    leaves = [*inputs, variant.sinks] if sinks else inputs
    expected = torch.autograd.grad(wanted, leaves, gradient)
    for actual in (tree(None, *inputs, 0.3, variant), tree.by_blocks(*inputs, 0.3, variant)):
        torch.testing.assert_close(actual, wanted)
        torch.testing.assert_close(torch.autograd.grad(actual, leaves, gradient), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "lean"), [("llama", True), ("qwen2", True), ("qwen3-moe", True), ("gpt2", False)])
def test_known_families_get_the_lean_layer(family, lean):
    engine = FsdpEngine(ModelConfig(path=tiny.model_path(family)), device=tiny.device())
    assert any(isinstance(module, LeanLayer) for module in engine.model.module.modules()) == lean


def test_a_lean_layer_that_gives_other_results_is_taken_out_again(monkeypatch):
    batch = Batch.from_dict({"prompt_ids": [[1, 20, 30]] * 2, "response_ids": [[40, 2], [41, 42, 2]]})
    wanted = engine_and_passes()[0].forward(batch).logprobs
    monkeypatch.setattr("rl_controller.models.fast_path.lean.rotate", lambda x, cos, sin: -x.roll(1, 0))
    engine, _ = engine_and_passes()
    assert not engine.model.declined
    assert not any(isinstance(module, LeanLayer) for module in engine.model.module.modules())
    torch.testing.assert_close(engine.forward(batch).logprobs, wanted, atol=1e-5, rtol=0)


def test_rows_with_routes_share_tokens_up_to_the_first_that_took_other_experts():
    prompt, (engine, passes) = tiny.random_ids(random.Random(0), 40, 40), engine_and_passes(family="qwen3-moe")
    batch = Batch.from_dict({"prompt_ids": [prompt] * 3, "response_ids": [[5, 6], [7, 8], [9, 10]]})
    batch = batch.with_columns(**engine.forward(batch, routes=True).routes)
    for row, place in (1, 39), (2, 30):
        routes = batch.rows("prompt_routes")[row]
        routes[place, 1] = (routes[place, 1] + 1) % 4
    together = engine.forward(batch).logprobs
    assert passes[-1] == 41 + 2 + 11
    torch.testing.assert_close(together, torch.cat([engine.forward(batch[[row]]).logprobs for row in range(3)]))
