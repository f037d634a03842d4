"""Folders as they are published train, and their exports load where they did: wrappers, FP8, MXFP4 and adapters."""

import json
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import published
import sources
import tiny
from engine_contract import LANGUAGE, TEMPERATURE, Layout, assert_outputs, backward, fsdp, over, share, stacked, train
from engine_contract import Reference as PlainReference
from rl_config import ConfigError, LoraConfig, ModelConfig
from rl_controller.models import load_module
from rl_engines import FsdpEngine, write_peft_merged
from rl_engines.checkpoint import Piece, SavedPieces, save_pieces

ONLY, LORA = {"heads": [LANGUAGE]}, LoraConfig(rank=3, alpha=5)


class Reference(PlainReference):
    """Scores with a model that is given."""

    def __init__(self, model):
        self.model, self.head = model.eval(), LANGUAGE


def load(kind, folder):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def scores(engine, **options):
    """This rank's rows, and what the engine gives for them."""
    batch = share(engine, tiny.uneven_batch(0))
    return batch, stacked(engine.forward(batch, temperature=TEMPERATURE, entropy=True, **options))


def assert_scores(results, model):
    for batch, actual in results:
        torch.testing.assert_close(actual, Reference(model).scores(batch), atol=2e-4, rtol=0)


@over(
    [
        *(fsdp(1, family, **ONLY) for family in published.WRAPPERS),
        *(fsdp(2, family, **ONLY) for family in ("gemma3", "mistral3")),
    ]
)
def test_a_wrapper_trains_on_text_and_is_exported_with_its_towers_unchanged(layout, head, tmp_path):
    source = published.save_wrapper(tmp_path / "source", layout.family)
    layout = replace(layout, folder=source)

    def run(lora, folder):
        engine = layout.engine(head, lora=lora)
        assert engine._weights.model.declined is None
        before = scores(engine)
        train(engine, head, 1)
        engine.export(folder)
        return before, scores(engine)

    kind, stored = AutoModelForImageTextToText, sources.tensors(source)
    towers = [key for key in stored if "language_model" not in key[1] and "lm_head" not in key[1]]
    assert towers
    for lora, folder in (None, tmp_path / "whole"), (LORA, tmp_path / "lora"):
        before, after = zip(*layout.run(lambda: run(lora, folder)), strict=True)  # noqa: B023
        assert (before[0][1] - after[0][1]).abs().max() > 0.01
        assert_scores(before, load(kind, source))
        assert_scores(after, exported := load(kind, folder))
        assert exported.config.architectures == [type(exported).__name__]
        written = sources.tensors(folder)
        assert written.keys() == stored.keys()
        torch.testing.assert_close(*({key: x[key] for key in towers} for x in (written, stored)), atol=0, rtol=0)
    for base in [kind, AutoModelForCausalLM] if "qwen" in layout.family else [kind]:
        model = base.from_pretrained(source, dtype=torch.float32)
        assert_scores(after, peft.PeftModel.from_pretrained(model, folder / "adapter"))
    assert_scores(after, load_module(ModelConfig(path=str(folder / "adapter")), torch.device("cpu"), torch.float32))


def with_more_tensors(engine, folder, more):
    """Rewrites a checkpoint's weights."""
    saved = SavedPieces(folder / "weights")
    tensors = more({name: saved.read(name) for name in saved.shapes})
    save_pieces({name: Piece.whole(x) for name, x in tensors.items()}, folder / "weights", engine._world)


@pytest.mark.fsdp
@pytest.mark.parametrize("lora", [LoraConfig(), LORA], ids=["whole", "lora"])
def test_a_checkpoint_that_holds_the_tower_resumes_and_exports(tmp_path, lora):
    layout = Layout("fsdp", 1, folder=published.save_wrapper(tmp_path / "source", "gemma3"))
    tower = {"model.vision_tower.encoder.layers.0.mlp.fc1.weight": torch.ones(8, 8)}

    def run():
        first, second = (layout.engine(LANGUAGE, lora=lora) for _ in range(2))
        train(first, LANGUAGE, 1)
        first.save(tmp_path / "checkpoint")
        first.export(tmp_path / "live")
        with_more_tensors(first, tmp_path / "checkpoint", lambda tensors: tensors | tower)
        second.load(tmp_path / "checkpoint")
        assert train(second, LANGUAGE, 2) == train(first, LANGUAGE, 2)

    layout.run(run)
    FsdpEngine.export_checkpoint(ModelConfig(path=layout.path, lora=lora), tmp_path / "checkpoint", tmp_path / "saved")
    sources.assert_same_model(tmp_path / "live", tmp_path / "saved")


def fp8_blocks(plain, folder):
    return published.save_fp8(tiny.save_model(plain, "qwen3-moe"), folder)


def fp8_rows(plain, folder):
    settings = {"suffix": "_scale", "method": "compressed-tensors", "format": "float-quantized"}
    return published.save_fp8(tiny.save_model(plain, "llama"), folder, (1, 1000), **settings)


def fp8_wrapper(plain, folder):
    return published.save_fp8(published.save_wrapper(plain, "mistral3"), folder, None)


QUANTIZED = {write.__name__: write for write in (fp8_blocks, fp8_rows, fp8_wrapper, published.save_mxfp4)}


@over(
    [
        *(fsdp(1, name, **ONLY) for name in QUANTIZED),
        *(fsdp(2, name, **ONLY) for name in ("fp8_blocks", "save_mxfp4")),
        *(Layout(backend, 1, "fp8_blocks", **ONLY) for backend in ("megatron", "veomni")),
    ]
)
def test_a_quantized_folder_trains_as_its_values_and_is_exported_as_plain_weights(layout, head, tmp_path):
    layout = replace(layout, folder=QUANTIZED[layout.family](plain := tmp_path / "plain", tmp_path / "source"))
    adapters = {"whole": None, "lora": LORA}

    def run():
        for name, lora in adapters.items():
            engine = layout.engine(head, lora=lora)
            backward(engine, head, 1)
            assert engine.optimizer_step(lr=0) > 0
            engine.export(tmp_path / name)
        return scores(engine)

    kind = AutoModelForImageTextToText if "wrapper" in layout.family else AutoModelForCausalLM
    assert_scores(layout.run(run), load(kind, plain))
    for name, lora in adapters.items():
        adapter = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"] if lora else []
        sources.assert_same_model(plain, tmp_path / name, adapter)


def gpt2_adapter(base, folder):
    return published.save_adapter(tiny.save_model(base, "gpt2"), folder, target_modules=["c_attn"], fan_in_fan_out=True)


def patterned_adapter(base, folder):
    settings = {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.self_attn.q_proj": 7}}
    return published.save_adapter(tiny.save_model(base), folder, target_modules=["q_proj", "v_proj"], **settings)


def experts_adapter(base, folder):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return published.save_adapter(tiny.save_model(base, "gpt-oss"), folder, target_parameters=targets)


def wrapper_adapter(base, folder):
    return published.save_adapter(published.save_wrapper(base, "qwen3_5"), folder, AutoModelForImageTextToText)


ADAPTERS = {write.__name__: write for write in (gpt2_adapter, patterned_adapter, experts_adapter, wrapper_adapter)}


@over(
    [
        *(fsdp(1, name, **ONLY) for name in ADAPTERS),
        fsdp(2, "patterned_adapter", **ONLY),
        Layout("megatron", 2, "patterned_adapter", {"tensor": 2}, **ONLY),
    ]
)
def test_an_adapter_folder_goes_on_from_its_base(layout, head, tmp_path):
    adapted = ADAPTERS[layout.family](base := tmp_path / "base", tmp_path / "adapter")
    layout = replace(layout, folder=str(tmp_path / "adapter"))

    def run():
        whole, frozen = layout.engine(head), layout.engine(head, lora=LORA, trainable=False)
        engine = layout.engine(head, lora=LORA)
        before = [scores(one) for one in (whole, frozen, engine)]
        whole.export(tmp_path / "whole")
        train(engine, head, 1)
        before.append(scores(engine, adapter=False))
        engine.export(tmp_path / "lora")
        return before, scores(engine)

    kind = AutoModelForImageTextToText if "wrapper" in layout.family else AutoModelForCausalLM
    for before, after in layout.run(run):
        assert (before[0][1] - after[1]).abs().max() > 0.01
        assert_scores(before, adapted)
        assert_scores(before, load(kind, tmp_path / "whole"))
        assert_scores([after], load(kind, tmp_path / "lora"))
        assert_scores([after], peft.PeftModel.from_pretrained(load(kind, base), tmp_path / "lora" / "adapter"))
    assert json.loads((tmp_path / "lora/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )
    write_peft_merged(ModelConfig(path=layout.path), tmp_path / "merged")
    assert_scores(before, load(kind, tmp_path / "merged"))


@pytest.mark.fsdp
def test_an_adapter_that_a_run_cannot_go_on_from_is_refused_with_what_to_do(tmp_path):
    def refused(name, message, lora=None):
        with pytest.raises(ConfigError, match=message):
            Layout("fsdp", 1, folder=str(tmp_path / name)).engine(LANGUAGE, lora=lora)

    base = tiny.model_path("qwen3")
    for name, settings in {"plain": {}, "dora": {"use_dora": True}, "head": {"modules_to_save": ["lm_head"]}}.items():
        published.save_adapter(base, tmp_path / name, **settings)
    refused("plain", r"model\.lora\.rank=2 or more", LoraConfig(rank=1))
    refused("plain", r"model\.lora\.targets leaves out .*q_proj", LoraConfig(rank=2, targets=["v_proj"]))
    refused("dora", r"use_dora\. Merge it with `rl export")
    refused("head", r"lm_head\.weight\. Merge it with `rl export")
    tensors = load_file(file := tmp_path / "plain" / "adapter_model.safetensors")
    for lost in "layers.1.self_attn.q_proj.lora_B", "layers.1.":
        save_file({key: x for key, x in tensors.items() if lost not in key}, file)
        refused("plain", r"lacks .*layers\.1\.self_attn\.q_proj")
    published.change_config(tmp_path / "plain", "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    refused("plain", r"an adapter for .*gone, where there is no model")


@over(
    [
        *(fsdp(1, family, **ONLY) for family in ("gpt-oss", "llama4", "nemotron-h")),
        fsdp(2, "qwen3-moe", gradient_checkpointing=True, **ONLY),
        Layout("veomni", 1, "qwen3-moe", **ONLY),
        Layout("veomni", 2, "qwen3-moe", {"expert": 2}, **ONLY),
        Layout("veomni", 4, "qwen3-moe", {"expert": 2}, **ONLY),
        Layout("megatron", 4, "deepseek", {"tensor": 2, "expert": 2}, **ONLY),
    ]
)
def test_the_default_targets_train_as_peft_does_and_include_the_experts(layout, head, tmp_path):
    def run():
        engine = layout.engine(head, lora=LORA)
        engine.export(tmp_path / "start")
        reference = PlainReference(layout.path, head)
        adapted = peft.PeftModel.from_pretrained(reference.model, tmp_path / "start/adapter", is_trainable=True).eval()
        reference.weights = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        assert any(".experts." in name for name in reference.weights) == (layout.family != "nemotron-h")
        reference.optimize()
        assert train(engine, head, 1, 2) == pytest.approx(reference.train(1, 2), rel=1e-4)
        assert_outputs(engine, reference, share(engine, tiny.uneven_batch(0)))
        assert_scores([scores(engine, adapter=False)], tiny.reference(layout.path))
        merged = dict(adapted.merge_and_unload().named_parameters())
        torch.testing.assert_close({name: x.cpu() for name, x in engine.named_weights()}, merged, atol=1e-4, rtol=0)
        engine.export(tmp_path / "end")
        torch.testing.assert_close(dict(tiny.reference(tmp_path / "end").named_parameters()), merged, atol=1e-4, rtol=0)

    layout.run(run)


@pytest.mark.fsdp
def test_a_checkpoint_whose_adapter_leaves_the_experts_alone_goes_on_so(tmp_path):
    layout, attention = fsdp(1, "qwen3-moe"), replace(LORA, targets=[f"{name}_proj" for name in "qkvo"])

    def run():
        first, second = layout.engine(LANGUAGE, lora=attention), layout.engine(LANGUAGE, lora=LORA)
        train(first, LANGUAGE, 1)
        first.save(tmp_path / "checkpoint")
        first.export(tmp_path / "live")
        second.load(tmp_path / "checkpoint")
        assert train(second, LANGUAGE, 2, 3) == pytest.approx(train(first, LANGUAGE, 2, 3), rel=1e-5)
        torch.testing.assert_close(dict(second.named_weights()), dict(first.named_weights()))

    layout.run(run)
    FsdpEngine.export_checkpoint(ModelConfig(path=layout.path, lora=LORA), tmp_path / "checkpoint", tmp_path / "saved")
    sources.assert_same_model(tmp_path / "live", tmp_path / "saved")
