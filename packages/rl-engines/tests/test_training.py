"""The optimizer, checkpoints, the export, and the work that the engine leaves undone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import tiny
from rl_config import ConfigError, EngineConfig, ModelConfig, OptimizerConfig
from rl_controller import Batch
from rl_engines import EngineRegistry, FsdpEngine, learning_rate

PROMPT, RESPONSES = [5, 6, 7, 8, 9], [[10, 11, 12], [13, 14], [15, 16, 17, 18]]
BATCH = Batch.from_dict({"prompt_ids": [PROMPT] * 3, "response_ids": RESPONSES})


def likelihood(outputs, batch):
    return -outputs.logprobs.sum(), {}


def build(family="llama", dtype="float32", device=None, **settings):
    model = ModelConfig(path=tiny.model_path(family), dtype=dtype)
    return EngineRegistry.new("language_model", model, EngineConfig(**settings), device or tiny.device())


def train(engine, steps):
    norms = []
    for _ in range(steps):
        engine.forward_backward(BATCH, likelihood)
        norms.append(engine.optimizer_step())
    return norms


def weights(engine):
    return torch.cat([weight.cpu().flatten() for _, weight in engine.named_weights()])


def record(module):
    """The shape of the module's first input at each call from now on."""
    shapes = []
    module.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("limit", [0.5, None])
def test_steps_equal_torchs_clipping_and_adamw(limit):
    settings = OptimizerConfig(lr=1e-2, weight_decay=0.1, beta1=0.8, beta2=0.9, eps=1e-2, max_grad_norm=limit)
    engine, model = build(optimizer=settings), tiny.reference(tiny.model_path())
    adam = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-2)
    norms = []
    for _ in range(3):
        sum(-tiny.logprobs(model, PROMPT, response).sum() for response in RESPONSES).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit or torch.inf).item())
        adam.step()
        adam.zero_grad()
    assert train(engine, 3) == pytest.approx(norms, rel=1e-4)
    wanted = torch.nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(weights(engine), wanted, atol=1e-4, rtol=0)


def test_small_updates_are_not_lost_in_bfloat16():
    moved = {}
    for dtype in ("float32", "bfloat16"):
        engine = build(dtype=dtype, optimizer=OptimizerConfig(lr=1e-6))
        before = weights(engine)
        train(engine, 5)
        moved[dtype] = (weights(engine) - before).abs().mean().item()
    assert moved["float32"] > 4e-6
    assert moved["bfloat16"] == pytest.approx(moved["float32"], rel=0.05)


def test_the_computing_copy_follows_the_masters():
    engine = build(dtype="bfloat16", optimizer=OptimizerConfig(lr=1e-2))
    train(engine, 1)
    copies = dict(engine.model.module.named_parameters())
    assert all(torch.equal(copies[name], master.bfloat16()) for name, master in engine.named_weights())


def test_no_step_is_taken_without_a_gradient_or_with_one_that_is_not_finite():
    engine, twin = (build(optimizer=OptimizerConfig(lr=1e-2, weight_decay=0.5)) for _ in range(2))
    train(engine, 1)
    assert engine.forward_backward(BATCH[[]], likelihood) == {"loss": 0}
    assert engine.optimizer_step() == 0
    engine.forward_backward(BATCH, lambda outputs, _: (outputs.logprobs.sum() * torch.inf, {}))
    assert not torch.tensor(engine.optimizer_step()).isfinite()
    train(engine, 1)
    train(twin, 2)
    torch.testing.assert_close(weights(engine), weights(twin), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("qwen3-moe", "float32")])
def test_a_loaded_engine_goes_on_like_the_saved_one(tmp_path, family, dtype):
    saved, loaded = (build(family, dtype, optimizer=OptimizerConfig(lr=1e-2)) for _ in range(2))
    train(saved, 2)
    saved.save(tmp_path)
    loaded.load(tmp_path)
    assert train(loaded, 2) == pytest.approx(train(saved, 2), rel=1e-5)
    torch.testing.assert_close(weights(loaded), weights(saved), atol=1e-6, rtol=0)


def test_another_models_checkpoint_is_refused(tmp_path):
    build("qwen3").save(tmp_path)
    with pytest.raises(ValueError, match="holds another model"):
        build("llama").load(tmp_path)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32"), ("qwen3-moe", "float32")])
def test_the_export_holds_the_masters_and_stays_tied(tmp_path, family, dtype):
    engine = build(family, dtype, optimizer=OptimizerConfig(lr=1e-3))
    train(engine, 1)
    engine.export(tmp_path)
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(torch.nn.utils.parameters_to_vector(exported.parameters()), weights(engine))
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == (family != "qwen3-moe")
    assert exported(torch.tensor([PROMPT])).logits.isfinite().all()
    assert engine.model.dtype == getattr(torch, dtype)


def test_weights_that_a_sampler_may_share_are_not_offloaded():
    with pytest.raises(ValueError, match="offload_weights"):
        build().offload(weights=True, optimizer=False)


def test_a_value_model_gives_small_values_and_nothing_else():
    engine = EngineRegistry.new("value_model", ModelConfig(path=tiny.model_path("gpt2")), EngineConfig(), tiny.device())
    outputs = engine.forward(BATCH)
    assert 0 < outputs.values.abs().max() < 1
    assert torch.equal(outputs.values, engine.forward(BATCH).values)
    assert engine.model is None
    with pytest.raises(AttributeError, match="gives `values`"):
        _ = outputs.logprobs
    with pytest.raises(ValueError, match="no entropy"):
        engine.forward(BATCH, entropy=True)


def test_an_id_from_a_larger_embedding_is_refused():
    with pytest.raises(ValueError, match=f"response_ids has the id {tiny.VOCAB}, but"):
        build().forward(Batch.from_dict({"prompt_ids": [PROMPT], "response_ids": [[5, tiny.VOCAB]]}))


def test_a_prompt_and_a_repeated_response_are_computed_once():
    engine = build()
    passes = record(engine.model.module.get_input_embeddings())
    engine.forward_backward(Batch.concat([BATCH, BATCH]), likelihood)
    assert passes == [(1, len(PROMPT) + 2 + 1 + 3)]


@pytest.mark.parametrize("family", ["llama", "own-attention"])
def test_passes_keep_to_the_budget(family):
    engine = build(family, max_tokens_per_micro_batch=8)
    passes = record(engine.model.module.get_input_embeddings())
    engine.forward(BATCH)
    assert len(passes) > 1
    assert max(rows * width for rows, width in passes) <= 8


@pytest.mark.parametrize("family", ["llama", "softcap"])
def test_logits_exist_for_one_chunk_at_a_time(family):
    class Logits(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            # The output layer's weights, transposed, also end in the vocabulary.
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (tiny.VOCAB,) and result.shape[-2:-1] != (32,):
                self.largest = max(self.largest, result.numel() // tiny.VOCAB)
            return result

    def pack(tensor):
        kept.append(tensor.shape[-1:] == (tiny.VOCAB,) and tensor.shape[-2:-1] != (32,) and tensor.numel() > 0)
        return tensor

    engine, kept = build(family, options={"head_chunk_tokens": 3}), []
    with Logits() as logits, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        engine.forward_backward(BATCH, likelihood, entropy=True)
    assert logits.largest == 3
    assert kept
    assert not any(kept)


@pytest.mark.parametrize(
    ("setting", "memory_gib", "calls"), [(None, 8, 1), (None, 1e-4, 2), (True, 8, 2), (False, 1e-4, 1)]
)
def test_layers_are_recomputed_when_asked_or_when_a_pass_would_not_fit(setting, memory_gib, calls):
    options = {"gradient_checkpointing": setting}
    engine = build(device=tiny.device(memory_gib), max_tokens_per_micro_batch=1000, options=options)
    seen = record(engine.model.module.model.layers[0].self_attn.q_proj)
    batch = Batch.from_dict({"prompt_ids": [[5] * 100, [6] * 100, [7] * 100], "response_ids": RESPONSES})
    engine.forward_backward(batch, likelihood)
    assert len(seen) == calls


def test_the_chosen_budget_grows_with_memory():
    small, large = (build(device=tiny.device(gib)).max_tokens_per_micro_batch for gib in (0.01, 0.1))
    assert 9 * small < large < 13 * small


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "cosine", "min_lr_ratio": 0, "warmup_steps": 2}, [0.5, 1, 0.75, 0.25, 0]),
    ],
)
def test_schedules(settings, rates):
    config = OptimizerConfig(lr=1, **settings)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(rates)


def test_what_the_engine_cannot_do_is_refused_by_name():
    with pytest.raises(ConfigError, match="nonesuch has no engine"):
        build(backend="nonesuch")
    with pytest.raises(ConfigError, match=r"actor\.devices=2 needs a process for each device.*torchrun"):
        build(devices=2)
    with pytest.raises(ConfigError, match=r"actor\.options\.recompute"):
        build(options={"recompute": True})
    frozen = FsdpEngine(ModelConfig(path=tiny.model_path()), trainable=False)
    with pytest.raises(RuntimeError, match="trainable=False"):
        frozen.forward_backward(BATCH, likelihood)


def test_another_package_adds_a_backend_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "extra_backend.py").write_text(
        "from rl_engines import EngineRegistry, FsdpEngine\n"
        "@EngineRegistry.register('language_model', 'extra', ['cpu', 'cuda'])\n"
        "class Extra(FsdpEngine): ...\n"
    )
    (info := tmp_path / "extra_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rl_engines.backends]\nextra = extra_backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(build(backend="extra")).__name__ == "Extra"
