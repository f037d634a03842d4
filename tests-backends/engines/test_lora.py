"""LoRA on each engine, against plain peft on one unpadded sequence at a time."""

import asyncio
import random
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import ranks
import tiny
from engine_contract import (
    LANGUAGE,
    VALUE,
    Layout,
    Reference,
    assert_gradients,
    assert_outputs,
    backward,
    fsdp,
    over,
    settings,
    share,
    stacked,
    train,
)
from rl_config import ConfigError, LoraConfig, ModelConfig
from rl_controller.models import load_info, load_model
from rl_engines import EngineRegistry
from rl_engines.checkpoint import SavedPieces
from rl_engines.lora import initial_adapter
from rl_rollout import LocalSampler, Request, SamplingParams

LORA = LoraConfig(rank=3, alpha=5)
RECOMPUTED = {"gradient_checkpointing": True}
IDS = torch.tensor([[5, 6, 7, 8, 9, 10]])


class Adapted(Reference):
    def __init__(self, path, head):
        super().__init__(path, head)
        # peft's shorthand would take in a mixture's experts, whose factors it lays out differently.
        targets = r".*\.[qkvo]_proj" if self.model.config.model_type == "qwen3_moe" else "all-linear"
        transposed = self.model.config.model_type == "gpt2"
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, fan_in_fan_out=transposed)
        self.peft = peft.get_peft_model(self.model, config).eval()
        initial = initial_adapter(load_info(ModelConfig(path=path, lora=linear_lora(path))).adapter)
        assert not self.model.load_state_dict(initial, strict=False).unexpected_keys
        named = [*self.model.named_parameters(), *self.weights.items()]
        self.weights = {name: weight for name, weight in named if weight.requires_grad}
        self.optimize()

    def merged(self):
        weights = dict(self.peft.merge_and_unload().named_parameters())
        if self.head == VALUE:
            weights.pop("lm_head.weight", None)
        return weights | {name: weight for name, weight in self.weights.items() if name.startswith("score.")}


def linear_lora(path):
    return replace(LORA, targets=["q_proj", "k_proj", "v_proj", "o_proj"]) if path.endswith("moe") else LORA


def assert_merged(weights, wanted):
    torch.testing.assert_close({name: x.cpu() for name, x in weights}, wanted, atol=1e-4, rtol=0)


@over(
    [
        (fsdp(1, "gpt2", heads=[LANGUAGE], **RECOMPUTED), fsdp(2, "gpt2")),
        (fsdp(2, "qwen2", sequence=2, heads=[LANGUAGE], **RECOMPUTED), fsdp(1, "qwen2")),
        (Layout("veomni", 2, "qwen3-moe", {"expert": 2}, RECOMPUTED, [LANGUAGE]), fsdp(1, "qwen3-moe")),
        (fsdp(2, shard_devices=1, heads=[VALUE]), Layout("veomni", 1)),
        (Layout("megatron", 2, "qwen2", {"tensor": 2}, RECOMPUTED, [LANGUAGE]), fsdp(1, "qwen2")),
        (Layout("megatron", 2, "llama", {"pipeline": 2}, {}, [VALUE]), Layout("megatron", 2)),
    ]
)
def test_training_equals_peft_and_goes_on_under_another_layout(layout, head, tmp_path):
    first, second = layout
    lora = linear_lora(first.path)

    def start():
        engine, reference = first.engine(head, lora=lora), Adapted(first.path, head)
        assert train(engine, head, 1) == pytest.approx(reference.train(1), rel=1e-4)
        own = share(engine, tiny.uneven_batch(0))
        if head == LANGUAGE:
            base = stacked(engine.forward(own, adapter=False, **settings(head)))
            torch.testing.assert_close(base, Reference(first.path, head).scores(own), atol=1e-4, rtol=0)
            assert (base - reference.scores(own)).abs().max() > 0.01
        assert_outputs(engine, reference, own)
        backward(engine, head, 2)
        reference.backward(tiny.uneven_batch(2))
        assert_gradients(engine, reference)
        assert engine.optimizer_step() == pytest.approx(reference.step(), rel=1e-4)
        engine.save(tmp_path / "checkpoint")
        assert SavedPieces(tmp_path / "checkpoint" / "weights").shapes.keys() == reference.weights.keys()
        engine.export(tmp_path / "live")
        assert_merged(engine.named_weights(), reference.merged())

    def resume():
        engine, reference = second.engine(head, lora=lora, offload_weights=True), Adapted(second.path, head)
        engine.load(tmp_path / "checkpoint")
        reference.train(1, 2)
        if not engine.data_parallel.rank:
            check_exports(reference)
        assert train(engine, head, 3) == pytest.approx(reference.train(3), rel=1e-4)
        engine.offload(weights=True, optimizer=True)
        assert_merged(engine.named_weights(), reference.merged())

    def check_exports(reference):
        engine = EngineRegistry.get_engine_cls(head, second.backend, "cpu")
        engine.export_checkpoint(ModelConfig(path=second.path, lora=lora), tmp_path / "checkpoint", tmp_path / "saved")
        if head == LANGUAGE:
            kind, options, wanted = AutoModelForCausalLM, {}, reference.model(IDS).logits
        else:
            kind, options = AutoModelForTokenClassification, {"num_labels": 1}
            hidden = reference.model.base_model(IDS)[0]
            wanted = hidden @ reference.weights["score.weight"].T + reference.weights["score.bias"]
        for folder in (tmp_path / "live", tmp_path / "saved"):
            merged, report = kind.from_pretrained(folder, output_loading_info=True)
            base = kind.from_pretrained(second.path, **options)
            assert not any(report.values())
            assert (base(IDS).logits - wanted).abs().max() > 0.01
            for model in (merged, peft.PeftModel.from_pretrained(base, folder / "adapter")):
                torch.testing.assert_close(model(IDS).logits, wanted, atol=1e-4, rtol=0)

    first.run(start)
    second.run(resume)


@over([fsdp(1, heads=[LANGUAGE]), fsdp(2, heads=[LANGUAGE])])
def test_in_bfloat16_only_the_adapter_has_masters_and_the_export_loses_nothing(layout, head, tmp_path):
    def check():
        engine = layout.engine(head, "bfloat16", lora=replace(LORA, targets=["q_proj", "layers.1.mlp.up_proj"]))
        train(engine, head, 1, 2)
        backward(engine, head, 3)
        held = engine._weights.masters
        assert sum("lora_" in name for name in held) == 6
        for name, piece in held.items():
            wanted = (torch.float32, True) if "lora_" in name else (torch.bfloat16, False)
            assert (piece.tensor.dtype, name in engine._weights.gradients()) == wanted
        engine.export(tmp_path / "master")
        engine.export(tmp_path / "sync", master=False)
        rounded = {name: weight.cpu() for name, weight in engine.named_weights(master=False)}
        assert {weight.dtype for weight in rounded.values()} == {torch.bfloat16}
        synced = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "sync").named_parameters())
        torch.testing.assert_close(synced, rounded, atol=0, rtol=0)

    layout.run(check)
    assert not (tmp_path / "sync" / "adapter").exists()
    wanted, adapter = (
        load_file(file)
        for file in (f"{layout.path}/model.safetensors", tmp_path / "master/adapter/adapter_model.safetensors")
    )
    for name in [name for name in adapter if "lora_A" in name]:
        change = 5 / 3 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
        assert change.abs().max() > 1e-3
        wanted[name.removeprefix("base_model.model.").replace(".lora_A", "")] += change
    torch.testing.assert_close(load_file(tmp_path / "master/model.safetensors"), wanted, atol=1e-6, rtol=0)


@pytest.mark.fsdp
def test_the_frozen_output_layer_costs_no_product_for_its_gradient():
    def operations(**options):
        shapes = []
        engine = fsdp(1).engine(LANGUAGE, **options)
        counter = {torch.ops.aten.mm: lambda *_, out_shape, **__: shapes.append(tuple(out_shape)) or 0}
        with FlopCounterMode(display=False, custom_mapping=counter):
            engine.forward_backward(tiny.weighted_batch([([5], [6, 7, 8])], random.Random(1)), total)
        return shapes

    def total(outputs, _):
        return outputs.logprobs.sum(), {}

    [(full, adapted)] = ranks.run(1, lambda: (operations(), operations(lora=LORA)))
    gradient = {(tiny.VOCAB, 32), (32, tiny.VOCAB)}  # A CPU computes it transposed.
    assert gradient & set(full)
    assert not gradient & set(adapted)


@pytest.mark.fsdp
def test_a_local_sampler_follows_the_lent_model_and_the_merged_weights():
    def check():
        engine, reference = fsdp(1).engine(LANGUAGE, lora=LORA), Adapted(tiny.model_path(), LANGUAGE)
        lent, separate = LocalSampler(engine.model), LocalSampler(load_model(engine._source, tiny.device()))
        train(engine, LANGUAGE, 1)
        reference.train(1)
        lent.load_weights(None, 1)
        separate.load_weights(engine.named_weights(master=False), 1)
        for sampler in (lent, separate):
            # With this many tokens, a CPU prepacks the weights.
            sample = asyncio.run(sampler.generate(Request([5, 6], SamplingParams(max_new_tokens=50), 0)))
            wanted = tiny.logprobs(reference.model, [5, 6], sample.ids)
            torch.testing.assert_close(torch.tensor(sample.logprobs), wanted, atol=1e-4, rtol=0)

    ranks.run(1, check)


@pytest.mark.fsdp
def test_what_lora_cannot_do_is_refused():
    def check():
        with pytest.raises(ValueError, match=r"adapter=False needs a model\.lora\.rank"):
            fsdp(1).engine(LANGUAGE).forward(tiny.uneven_batch(0), adapter=False)
        with pytest.raises(ConfigError, match=r"model\.lora\.targets: .*out_proj"):
            fsdp(1, "recurrent").engine(LANGUAGE, lora=replace(LORA, targets=["out_proj"]))

    ranks.run(1, check)
