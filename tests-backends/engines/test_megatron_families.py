"""DeepSeek-V3 and GLM-4.5 on the `megatron` engine. The contract suite has their layouts."""

import asyncio
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

import ranks
import sources
import tiny
from engine_contract import LANGUAGE, Layout, Reference, assert_gradients, assert_outputs, backward, train
from rl_config import EngineConfig, ModelConfig, ParallelConfig
from rl_controller.models import load_info, load_model
from rl_engines.megatron import MegatronEngine
from rl_rollout import LocalSampler, Request, SamplingParams
from rl_trainer.commands.check.shrink import fewest_layers, write_shrunken

pytestmark = pytest.mark.megatron

BIAS = "model.layers.2.mlp.gate.e_score_correction_bias"
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}


def assert_equals_transformers(path):
    def check():
        engine, reference = Layout("megatron", 1, folder=path).engine(LANGUAGE), Reference(path, LANGUAGE)
        assert_outputs(engine, reference, tiny.uneven_batch(0))
        backward(engine, LANGUAGE, 0)
        reference.backward(tiny.uneven_batch(0))
        assert_gradients(engine, reference)

    ranks.run(1, check)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, **PLAIN_ROPE}),
        ("deepseek", {"first_k_dense_replace": 3}),
        ("glm", {"attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 0, **PLAIN_ROPE}),
    ],
)
def test_other_settings_equal_transformers(family, changes, tmp_path):
    assert_equals_transformers(tiny.save_model(tmp_path, family, **changes))


def test_rl_check_shrinks_deepseek_to_a_model_that_runs_and_has_experts(tmp_path):
    AutoConfig.for_model(
        "deepseek_v3", num_attention_heads=2, num_key_value_heads=2, n_routed_experts=16
    ).save_pretrained(tmp_path)
    info = load_info(model := ModelConfig(path=str(tmp_path)))
    config = EngineConfig(backend="megatron", devices=2, parallel=ParallelConfig(tensor=2, expert=2))
    write_shrunken(model, info, fewest_layers(info, config), tmp_path / "small")
    MegatronEngine.check(load_info(ModelConfig(path=str(tmp_path / "small"))), config)
    assert_equals_transformers(str(tmp_path / "small"))


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_exports_keep_the_draft_layer_and_the_routers_bias(family, tmp_path):
    def with_draft_layer(tensors):
        draft = {key.replace("layers.2.", "layers.3."): x + 1 for key, x in tensors.items() if "layers.2." in key}
        return tensors | draft | {"model.layers.3.eh_proj.weight": torch.ones(32, 64).bfloat16()}

    sources.change_tensors(source := tiny.save_model(tmp_path / "source", family), with_draft_layer)
    layout = Layout("megatron", 2, parallel={"pipeline": 2}, folder=source)

    def export():
        engine = layout.engine(LANGUAGE, "bfloat16")
        backward(engine, LANGUAGE, 1)
        assert engine.optimizer_step(lr=0) > 0
        engine.export(tmp_path / "live")
        engine.save(tmp_path / "checkpoint")
        # As in transformers, only the routers compute in float32.
        unrounded = [name for name, x in engine.named_weights(master=False) if x.dtype == torch.float32]
        assert unrounded == [f"model.layers.{layer}.mlp.gate.weight" for layer in (1, 2)]

    layout.run(export)
    MegatronEngine.export_checkpoint(ModelConfig(path=source), tmp_path / "checkpoint", tmp_path / "saved")
    for name in ("live", "saved"):
        sources.assert_same_model(source, tmp_path / name)


def test_the_routers_bias_comes_from_the_checkpoint_and_a_sampler_follows(tmp_path):
    layout, other = Layout("megatron", 1, "deepseek"), tiny.save_model(tmp_path / "other", "deepseek")
    sources.change_tensors(other, lambda tensors: tensors | {BIAS: -tensors[BIAS]})

    def check():
        first, reference = replace(layout, backend="fsdp").engine(LANGUAGE), Reference(layout.path, LANGUAGE)
        first.save(tmp_path / "checkpoint")
        engine = replace(layout, folder=other).engine(LANGUAGE)
        with pytest.raises(AssertionError, match="not close"):
            assert_outputs(engine, reference, tiny.uneven_batch(0))
        engine.load(tmp_path / "checkpoint")
        assert train(engine, LANGUAGE, 1) == pytest.approx(reference.train(1), rel=1e-4)

        sampler = LocalSampler(load_model(ModelConfig(path=layout.path, dtype="float32"), tiny.device()))
        sampler.load_weights(engine.named_weights(master=False), 1)
        sample = asyncio.run(sampler.generate(Request([5, 6], SamplingParams(max_new_tokens=12), 0)))
        wanted = tiny.logprobs(reference.model, [5, 6], sample.ids)
        torch.testing.assert_close(torch.tensor(sample.logprobs), wanted, atol=1e-4, rtol=0)

    layout.run(check)


def test_a_layers_experts_take_two_products_however_many_they_are():
    layout, calls = Layout("megatron", 1, "deepseek", options={"transformer_engine": False}), []

    def count():
        engine = layout.engine(LANGUAGE, trainable=False)
        counter = {torch.ops.aten._grouped_mm: lambda _, weight, *__, **___: calls.append(weight[0]) or 0}
        with FlopCounterMode(display=False, custom_mapping=counter):
            engine.forward(tiny.uneven_batch(0)[[0]])
        return calls

    assert layout.run(count) == [[12] * 4]
