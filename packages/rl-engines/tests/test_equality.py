"""The engine against plain transformers, one unpadded sequence at a time."""

import random

import pytest
import torch

import tiny
from families import KINDS, MAIN
from rl_config import EngineConfig, ModelConfig
from rl_controller import Batch
from rl_engines import FsdpEngine

TEMPERATURE = 0.6


def loss(outputs, batch):
    return ((outputs.logprobs + 0.3 * outputs.entropy) * batch.flat("weight")).sum(), {"rows": len(batch)}


def expected(path, batch):
    model = tiny.reference(path)
    pairs = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
    full = torch.cat([tiny.distributions(model, p.tolist(), r.tolist(), TEMPERATURE) for p, r in pairs])
    logprobs = full.gather(1, batch.flat("response_ids")[:, None])[:, 0] * batch.flat("loss_mask")
    entropy = -(full.exp() * full).sum(-1) * batch.flat("loss_mask")
    total = ((logprobs + 0.3 * entropy) * batch.flat("weight")).sum()
    total.backward()
    return logprobs.detach(), entropy.detach(), total.item(), {n: p.grad for n, p in model.named_parameters()}


def engine_for(family, budget=None, dtype="float32", **options):
    config = EngineConfig(max_tokens_per_micro_batch=budget, options=options)
    return FsdpEngine(ModelConfig(path=tiny.model_path(family), dtype=dtype), config, tiny.device())


def assert_equal(engine, batch, reference):
    logprobs, entropy, total, gradients = reference
    outputs = engine.forward(batch, temperature=TEMPERATURE, entropy=True)
    torch.testing.assert_close(outputs.logprobs, logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(outputs.entropy, entropy, atol=1e-4, rtol=0)
    metrics = engine.forward_backward(batch, loss, temperature=TEMPERATURE, entropy=True)
    assert metrics == {"loss": pytest.approx(total, abs=1e-3), "rows": len(batch)}
    actual = dict(engine.named_gradients())
    assert actual.keys() == gradients.keys()
    for name, gradient in gradients.items():
        # The floor is for weights whose true gradient is 0, such as a bias on the keys.
        assert (actual[name].cpu() - gradient).abs().max() <= 1e-4 * max(gradient.abs().max(), 0.1), name
    engine.optimizer_step(lr=0.0)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *KINDS])
def test_logprobs_entropy_and_gradients_are_equal_for_each_cut(monkeypatch, family):
    monkeypatch.setattr("rl_controller.models.fast_path.runs.CHUNK", 8)
    batch = tiny.uneven_batch(0)
    reference = expected(tiny.model_path(family), batch)
    engine = engine_for(family, head_chunk_tokens=40)
    assert (engine.model.declined is None) == (family not in tiny.PLAIN)
    for budget in (1, 30, 45, 60, 90, 130, 10_000):
        engine.max_tokens_per_micro_batch = budget
        assert_equal(engine, batch, reference)


@pytest.mark.parametrize("seed", range(1, 9))
def test_random_batches_budgets_and_chunks(seed):
    rng, batch = random.Random(seed), tiny.uneven_batch(seed)
    engine = engine_for("llama", rng.randint(1, 200), head_chunk_tokens=rng.randint(1, 50))
    assert_equal(engine, batch, expected(tiny.model_path("llama"), batch))


@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "gpt2", "softcap", "logit-scale", "recurrent", *MAIN])
def test_gradient_checkpointing_changes_nothing(family):
    batch = tiny.uneven_batch(0)
    assert_equal(engine_for(family, gradient_checkpointing=True), batch, expected(tiny.model_path(family), batch))


@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "softcap", "qwen3.5", "nemotron-h", "lfm2"])
def test_bfloat16_is_close(family):
    batch = tiny.uneven_batch(0)
    logprobs, _, _, gradients = expected(tiny.model_path(family), batch)
    engine = engine_for(family, 60, "bfloat16")
    assert {weight.dtype for weight in engine.model.module.parameters()} == {torch.bfloat16}
    assert (engine.forward(batch, temperature=TEMPERATURE).logprobs - logprobs).abs().mean() < 0.05
    engine.forward_backward(batch, loss, temperature=TEMPERATURE, entropy=True)
    actual = torch.cat([gradient.cpu().flatten() for _, gradient in engine.named_gradients()])
    wanted = torch.cat([gradient.flatten() for gradient in gradients.values()])
    assert actual.dtype == torch.float32
    assert (actual - wanted).norm() < 0.15 * wanted.norm()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_long_prompts_keys_are_not_kept_once_for_each_response(checkpointing):
    rng = random.Random(0)
    responses = [tiny.random_ids(rng, 3, 3) for _ in range(24)]
    columns = {"prompt_ids": [tiny.random_ids(rng, 120, 120)] * 24, "response_ids": responses}
    batch = Batch.from_dict({**columns, "loss_mask": [[True] * 3] * 24, "weight": [[1.0, -1.0, 0.5]] * 24})
    engine, sizes = engine_for("llama", gradient_checkpointing=checkpointing), []
    reference = expected(tiny.model_path("llama"), batch)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
        assert_equal(engine, batch, reference)
    assert max(sizes) < 24 * 120 * engine.model.info.key_size


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_log_probs_alone_are_equal_over_parts_of_the_vocabulary(monkeypatch, temperature):
    monkeypatch.setattr("rl_engines.logits._PART", 16)
    batch, model = tiny.uneven_batch(0), tiny.reference(tiny.model_path())
    rows = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
    logprobs = torch.cat([tiny.logprobs(model, p.tolist(), r.tolist(), temperature) for p, r in rows])
    (logprobs * batch.flat("loss_mask") @ batch.flat("weight")).backward()
    engine = engine_for("llama", head_chunk_tokens=25)
    engine.forward_backward(batch, lambda out, own: (out.logprobs @ own.flat("weight"), {}), temperature=temperature)
    for name, gradient in engine.named_gradients():
        wanted = model.get_parameter(name).grad
        assert (gradient.cpu() - wanted).abs().max() <= 1e-4 * wanted.abs().max(), name


def test_changing_one_sample_moves_no_other():
    engine = engine_for("llama")
    first, second = (
        engine.forward(Batch.from_dict({"prompt_ids": [[5, 6, 7]] * 3, "response_ids": [[8, 9], other, [3, 4, 5]]}))
        for other in ([10, 11, 12], [20, 21, 22])
    )
    same = torch.isclose(first.logprobs, second.logprobs, atol=1e-6, rtol=0)
    assert same.tolist() == [True, True, False, False, False, True, True, True]


def test_the_stop_id_is_trained_and_attended_when_it_is_also_the_padding(tmp_path):
    path = tiny.save_model(tmp_path, pad_token_id=tiny.EOS, tie_word_embeddings=False)
    prompt, response = [tiny.EOS, 5, tiny.EOS, 6], [7, tiny.EOS]
    engine = FsdpEngine(ModelConfig(path=path, dtype="float32"), device=tiny.device())
    outputs = engine.forward(Batch.from_dict({"prompt_ids": [prompt], "response_ids": [response]}))
    wanted = tiny.logprobs(tiny.reference(path), prompt, response)
    torch.testing.assert_close(outputs.logprobs, wanted, atol=1e-4, rtol=0)
