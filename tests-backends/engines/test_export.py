"""An export is the source's folder with new weights: after a step at a rate of 0, it is the same model."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import ranks
import sources
import tiny
import tiny_vision
from engine_contract import LANGUAGE, Layout, backward, fsdp, over, train
from rl_config import LoraConfig, ModelConfig
from rl_controller.models import load_model
from rl_engines import FsdpEngine
from rl_engines.export import WeightsNotFinite

ONLY, LORA = {"heads": [LANGUAGE]}, LoraConfig(rank=2)
ADAPTER = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
COMMON = ("llama", "qwen2", "qwen3", "qwen3-moe")


def engine_of(folder, dtype="float32", lora=None):
    return Layout("fsdp", 1, folder=str(folder)).engine(LANGUAGE, dtype, lora=lora)


def export_untrained(source, folder):
    ranks.run(1, lambda: engine_of(source).export(folder))


@over(
    [
        *(fsdp(1, family, **ONLY) for family in tiny.FAMILIES | tiny.AWKWARD),
        *(fsdp(1, family, **ONLY) for family in tiny_vision.FAMILIES),
        fsdp(2, "qwen3-moe", **ONLY),
        *(Layout(backend, 1, family, **ONLY) for backend in ("megatron", "veomni") for family in COMMON),
        *(Layout("veomni", 1, family, **ONLY) for family in tiny_vision.FAMILIES),
        Layout("megatron", 2, "llama", {"pipeline": 2}, **ONLY),
        Layout("veomni", 2, "qwen3-moe", {"expert": 2}, **ONLY),
    ]
)
def test_at_a_rate_of_zero_the_export_is_the_source(layout, head, tmp_path):
    if layout.family in tiny_vision.FAMILIES:
        path, kind = tiny_vision.model_path(layout.family), AutoModelForImageTextToText
    else:
        path, kind = layout.path, AutoModelForCausalLM
    source = sources.publish(path, tmp_path / "source", kind)
    layout = replace(layout, folder=str(source))
    adapters = {"whole": None, "lora": LORA}

    def export():
        for name, lora in adapters.items():
            engine = layout.engine(head, lora=lora)
            backward(engine, head, 1)
            assert engine.optimizer_step(lr=0) > 0
            engine.export(tmp_path / name)

    layout.run(export)
    for name, lora in adapters.items():
        sources.assert_same_model(source, tmp_path / name, ADAPTER if lora else ())


def with_draft_layer(folder):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
    tiny.save_model(folder, "glm4_moe", **sizes, topk_group=1, first_k_dense_replace=1, num_nextn_predict_layers=1)

    def add(tensors):
        draft = {key.replace("layers.1.", "layers.2."): x.half() for key, x in tensors.items() if "layers.1." in key}
        return tensors | draft | {"model.layers.2.odd": torch.ones(3).half(), "model.layers.2.count": torch.tensor(7)}

    sources.change_tensors(folder, add)


def with_both_tied_names(folder):
    tiny.save_model(folder)
    sources.change_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def without_prefix(folder):
    tiny.save_model(folder, "gpt2")
    sources.change_tensors(folder, lambda tensors: {key.removeprefix("transformer."): x for key, x in tensors.items()})


def with_fused_experts(folder):
    tiny.reference(tiny.save_model(folder, "qwen3-moe")).save_pretrained(folder, save_original_format=False)


def in_a_wrapper(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": tiny.VOCAB}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


@pytest.mark.fsdp
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "write", [with_draft_layer, with_both_tied_names, without_prefix, with_fused_experts, in_a_wrapper]
)
def test_each_tensor_keeps_its_key_and_only_what_trains_changes(tmp_path, write, lora):
    write(source := tmp_path / "source")

    def export():
        engine = engine_of(source, lora=lora)
        engine.export(tmp_path / "untrained")
        train(engine, LANGUAGE, 1)
        engine.save(tmp_path / "checkpoint")
        return {name: weight.cpu() for name, weight in engine.named_weights()}

    [trained] = ranks.run(1, export)
    sources.assert_same_model(source, tmp_path / "untrained", ADAPTER if lora else ())
    model = ModelConfig(path=str(source), lora=lora or LoraConfig())
    FsdpEngine.export_checkpoint(model, tmp_path / "checkpoint", tmp_path / "trained")
    before, after = sources.tensors(source), sources.tensors(tmp_path / "trained")
    assert after.keys() == before.keys()
    untrained = {key for key in before if "layers.2." in key[1] or "visual" in key[1]}
    torch.testing.assert_close(*({key: own[key] for key in untrained} for own in (after, before)), atol=0, rtol=0)
    loaded = dict(tiny.reference(tmp_path / "trained").named_parameters())
    torch.testing.assert_close(loaded, trained, atol=1e-6, rtol=0)


@pytest.mark.fsdp
def test_other_weights_and_hidden_files_stay_behind_and_the_last_export_is_replaced(tmp_path):
    source = shutil.copytree(tiny.model_path(), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.reference(tiny.model_path()).state_dict(), source / "pytorch_model.bin")
    left = ["model.gguf", ".env", ".git/config", "checkpoint-5/model.safetensors", "checkpoint-5/config.json"]
    for name in [*left, "adapter/README.md", "licenses/NOTICE", "reward.py"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    export_untrained(sources.publish(tiny.model_path(), tmp_path / "shards"), tmp_path / "export")
    for folder in (tmp_path / "export", source / "runs" / "model"):
        export_untrained(source, folder)
        assert torch.equal(sources.logits(folder), sources.logits(tiny.model_path()))
    own = sources.files(tiny.model_path())
    assert sources.files(tmp_path / "export") == own | {"licenses/NOTICE", "reward.py", "LICENSE", "tokenizer.model"}
    assert sources.files(source / "runs" / "model") == own


@over([fsdp(1, **ONLY), fsdp(2, **ONLY)])
def test_weights_that_are_not_finite_replace_no_export(layout, head, tmp_path):
    def check():
        for name, lora in ("whole", None), ("lora", LORA):
            engine = layout.engine(head, lora=lora)
            engine.export(tmp_path / name)
            [*engine._trained.values()][-1].tensor.data.fill_(float("nan"))
            with pytest.raises(WeightsNotFinite, match="weight holds values that aren't finite"):
                engine.export(tmp_path / name)

    layout.run(check)
    sources.assert_same_model(layout.path, tmp_path / "whole")
    sources.assert_same_model(layout.path, tmp_path / "lora", ADAPTER)


@pytest.mark.fsdp
def test_a_lora_result_loads_with_all_of_a_small_update(tmp_path):
    source = sources.publish(tiny.model_path(), tmp_path / "source")
    result, name = tmp_path / "result", "model.layers.0.mlp.up_proj.weight"

    def load():
        engine = engine_of(source, "bfloat16", LORA)
        backward(engine, LANGUAGE, 1)
        engine.optimizer_step(lr=1e-5)
        engine.export(result)
        sampled = load_model(ModelConfig(path=str(result), dtype="bfloat16")).module.named_parameters()
        further = [engine_of(result, "bfloat16", lora).named_weights(master=False) for lora in (None, LORA)]
        return [dict(weights)[name].detach().cpu() for weights in (sampled, *further)]

    [loaded] = ranks.run(1, load)
    base, merged = (tiny.reference(folder).get_parameter(name) for folder in (source, result))
    assert (merged != base).float().mean() > 0.9
    assert (merged.bfloat16() == base).float().mean() > 0.9
    assert all(torch.equal(weight, merged) for weight in loaded)
