"""The kinds of layer on the fast path: what the trial at load catches, and recurrences against token-by-token loops."""

import logging
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils
from transformers.models.llama import modeling_llama

import tiny
from families import KINDS, WINDOW
from rl_config import ModelConfig
from rl_controller.models import families, load_info, load_model
from rl_controller.models.fast_path import (
    FULL,
    FusedNorm,
    Runs,
    ScanInputs,
    Span,
    TreeRecurrence,
    products,
    recurrence,
    runs,
    scan,
    trial,
)


def load(path, dtype="float32"):
    return load_model(ModelConfig(path=str(path), dtype=dtype), tiny.device())


def assert_plain(model, path, reason):
    assert reason in model.declined
    ids = torch.tensor([model.probe_ids(30)])
    logits = model.module(model.tensor(ids)).logits.cpu()
    torch.testing.assert_close(logits, tiny.reference(path)(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", KINDS)
def test_the_plan_knows_the_layers_that_the_trial_sees_also_in_bfloat16(family):
    model = load(tiny.model_path(family), "bfloat16")
    assert model.declined is None
    assert model.info.attention == load_info(ModelConfig(path=tiny.model_path(family))).attention
    assert {layer.span.size for layer in model.info.attention} <= {0, WINDOW}


@pytest.mark.parametrize(
    ("family", "setting", "span"),
    [("gemma3", "sliding_window", Span(200)), ("llama4", "attention_chunk_size", Span(200, chunked=True))],
)
def test_the_trial_crosses_a_window_that_is_far_longer_than_its_tokens(tmp_path, monkeypatch, family, setting, span):
    path = tiny.save_model(tmp_path, family, **{setting: 200})
    model = load(path)
    assert [layer.span for layer in model.info.attention] == [span, FULL]
    assert getattr(model.module.config, setting) == 200

    attend = trial.causal_attention
    monkeypatch.setattr(trial, "causal_attention", lambda *x: attend(*x[:4], products.Variant(FULL)))
    assert_plain(load(path), path, "other results")


def with_mask(monkeypatch, condition):
    """Llama with a mask that no setting speaks of."""

    def mask(**arguments):
        return masking_utils.create_causal_mask(**arguments, and_mask_function=lambda _, __, q, k: condition(q, k))

    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask)


def test_a_window_that_only_the_mask_knows_is_found_and_crossed(monkeypatch):
    with_mask(monkeypatch, lambda query, key: query - key < 40)
    assert {layer.span for layer in load(tiny.model_path()).info.attention} == {Span(40)}
    attend = trial.causal_attention
    monkeypatch.setattr(trial, "causal_attention", lambda *x: attend(*x[:4]))
    assert "other results" in load(tiny.model_path()).declined


def test_a_mask_that_differs_only_far_out_is_declined(monkeypatch):
    with_mask(monkeypatch, lambda query, key: (query - key < 1000) | (key < 4))
    assert_plain(load(tiny.model_path()), tiny.model_path(), "neither causal, a sliding window nor chunks")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "part"), [("qwen3.5", "scan"), ("nemotron-h", "scan"), ("lfm2", "convolve")])
def test_the_trial_catches_the_faintest_leak_from_one_sequence_to_the_next(monkeypatch, caplog, family, part, dtype):
    right = getattr(TreeRecurrence, part)

    def leaking(tree, *arguments):
        output = right(tree, *arguments)
        as_one_sequence = TreeRecurrence(np.arange(len(output)) - 1, output.device)
        return output + 1e-6 * right(as_one_sequence, *arguments)

    monkeypatch.setattr(TreeRecurrence, part, leaking)
    assert "other results" in load(tiny.model_path(family), dtype).declined
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("rl_")]
    assert "takes the plain path" in line


def test_the_trial_catches_a_response_that_starts_without_its_prompts_state(monkeypatch):
    right = scan.scan_by_chunks
    monkeypatch.setattr(scan, "scan_by_chunks", lambda runs, inputs, states: right(runs, inputs, None))
    assert_plain(load(path := tiny.model_path("qwen3.5")), path, "other results")


@pytest.mark.parametrize(("family", "centred"), [("gemma3", True), ("qwen3.5", True), ("olmo3", False)])
def test_norms_are_fused_by_their_form(family, centred):
    norms = [part for part in load(tiny.model_path(family)).module.modules() if type(part).__name__.endswith("RMSNorm")]
    assert {(isinstance(norm, FusedNorm), norm.rl_form.centred) for norm in norms} == {(True, centred)}


@pytest.mark.parametrize("family", ["granite-hybrid", "llama4", "qwen3.5-moe", "gpt-oss"])
def test_rounding_that_changes_a_route_does_not_fail_the_trial(family):
    class OtherRoutes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function not in (torch.topk, torch.Tensor.topk) or not arguments[0].isnan().any():
                return result
            # Only the packed pass has poisoned tokens. In it, every token prefers other experts.
            indices = (result.indices + 1) % arguments[0].shape[-1]
            return type(result)((arguments[0].gather(-1, indices), indices))

    with OtherRoutes():
        assert load(tiny.model_path(family), "bfloat16").declined is None


def test_a_norm_of_another_form_keeps_its_own_code(monkeypatch):
    monkeypatch.setattr("transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm._norm", lambda norm, x: x.tanh())
    model = load(tiny.model_path("gemma3"))
    assert model.declined is None
    assert not any(isinstance(part, FusedNorm) for part in model.module.modules())


def test_llama4_needs_its_line_in_the_table_of_families(monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "llama4_text")
    assert_plain(load(path := tiny.model_path("llama4")), path, "other results")


def test_what_a_sequence_keeps_is_counted_from_a_published_configuration(tmp_path):
    def info_of(kind, **settings):
        AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
        return load_info(ModelConfig(path=str(tmp_path)))

    # Of 32 layers, 8 attend with 4 key heads of 256. The others have 32 states of 128 by 128, and 3 earlier inputs.
    states = 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert info_of("qwen3_5_text").cache_bytes(1000, 2) == 8 * 2 * 1024 * 1000 * 2 + states
    gemma = info_of("gemma3_text", num_hidden_layers=6, sliding_window=100)
    assert gemma.cache_bytes(1000, 2) == 6 * 1000 * 2 * 1024 * 2
    assert gemma.cache_bytes(1000, 2, spans=True) == (1000 + 5 * 100) * 2 * 1024 * 2


def test_wrapped_functions_are_transformers_own_for_other_models():
    load(path := tiny.model_path("qwen3.5"))
    model, ids = AutoModelForCausalLM.from_pretrained(path), torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10]])
    torch.testing.assert_close(model(ids).logits[1], model(ids[1:]).logits[0])
    _, theirs, in_torch = vars(sys.modules[type(model).__module__])[recurrence.DELTA_RULE].args
    assert in_torch is not theirs
    assert in_torch.__code__.co_name == recurrence.DELTA_RULE


def random_tree(rng, tokens):
    """Mostly chains, with branches at any token, and some new roots."""
    previous = np.arange(tokens) - 1
    for place in np.flatnonzero(rng.random(tokens) < 0.15):
        previous[place] = rng.integers(-1, place)
    return previous


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_tree_of_chunks_equals_a_loop_over_tokens(monkeypatch, seed, delta):
    monkeypatch.setattr(runs, "CHUNK", 4)
    previous, _ = random_tree(np.random.default_rng(seed), 60), torch.manual_seed(seed)
    query, key = F.normalize(torch.randn(2, 60, 2, 5), dim=-1)
    decay = -torch.rand(60, 4) * torch.tensor([0, 0.1, 1, 30])
    leaves = [x.requires_grad_() for x in (query, key, torch.randn(60, 4, 3), decay, torch.rand(60, 4))]
    states, outputs = {-1: torch.zeros(4, 5, 3)}, []
    for place, (query, key, value, decay, strength) in enumerate(zip(*leaves, strict=True)):
        query, key = (x.repeat_interleave(2, 0)[:, None] for x in (query, key))
        state = states[previous[place]] * decay.exp()[:, None, None]
        states[place] = state + key.mT * strength[:, None, None] * (value[:, None] - delta * key @ state)
        outputs.append((query @ states[place])[:, 0])
    device = tiny.device().place
    actual = TreeRecurrence(previous, device).scan(ScanInputs(*(x.to(device) for x in leaves), delta))
    assert_same_with_gradients(actual.cpu(), torch.stack(outputs), leaves)


@pytest.mark.parametrize(("seed", "taps"), [(0, 2), (1, 3), (2, 4), (3, 4)])
def test_a_trees_convolution_equals_a_sum_over_each_tokens_ancestors(seed, taps):
    previous, _ = random_tree(np.random.default_rng(seed), 60), torch.manual_seed(seed)
    x, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in [(60, 5), (5, taps), (5,)]]
    outputs = []
    for place in range(60):
        outputs.append(bias)
        for tap in reversed(range(taps)):
            if place >= 0:
                outputs[-1], place = outputs[-1] + weight[:, tap] * x[place], previous[place]
    device = tiny.device().place
    actual = TreeRecurrence(previous, device).convolve(*(x.to(device) for x in leaves))
    assert_same_with_gradients(actual.cpu(), torch.stack(outputs), leaves)


def assert_same_with_gradients(actual, wanted, leaves):
    torch.testing.assert_close(actual, wanted)
    direction = torch.randn_like(wanted)
    gradients = (torch.autograd.grad(output, leaves, direction) for output in (actual, wanted))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("fault", "reason"), [("missing", "The extra `fla` brings it"), ("wrong", "differ from ours")])
def test_fla_gives_way_with_one_line(monkeypatch, caplog, request, fault, reason):
    request.addfinalizer(scan._fla_works.cache_clear)
    scan._fla_works.cache_clear()
    monkeypatch.setattr(scan, "FLA_DEVICES", ("cpu",))
    if fault == "missing":
        for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
            monkeypatch.setitem(sys.modules, name, None)
    else:
        monkeypatch.setattr(scan, "scan_by_fla", lambda runs, x, states: scan.scan_by_chunks(runs, x, states.flip(0)))
    inputs = ScanInputs(*torch.rand(3, 9, 2, 4, dtype=torch.bfloat16), -torch.rand(9, 2), torch.rand(9, 2), True)
    some = Runs(np.array([4, 5]), torch.device("cpu"))
    with caplog.at_level(logging.WARNING), torch.inference_mode():
        for _ in range(2):
            torch.testing.assert_close(scan.scan_runs(some, inputs, None), scan.scan_by_chunks(some, inputs, None))
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("rl_")]
    assert reason in line
