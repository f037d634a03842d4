"""What lets a large model train on one device: a 4-bit base under LoRA, and masters that stay in host memory."""

import asyncio
import weakref
from dataclasses import replace

import peft
import pytest
import torch

import published
import ranks
import tiny
from engine_contract import LANGUAGE, VALUE, Reference, assert_outputs, backward, fsdp, over, train
from rl_config import ConfigError, EngineConfig, LoraConfig, ModelConfig
from rl_controller.models import import_bitsandbytes, load_info, load_model, nf4
from rl_engines import FsdpEngine
from rl_rollout import LocalSampler, Request, SamplingParams

ONLY, LORA = {"heads": [LANGUAGE]}, LoraConfig(rank=3, alpha=5)
NF4 = {"lora": LORA, "quantization": "nf4"}
KEPT = ("norm", "bias", "router", ".gate.", "sinks", "ln_", "conv1d")


def rounded(model):
    """Gives the matrices in the layers the values that bitsandbytes gives them in 4 bits."""
    functional = import_bitsandbytes().functional
    for name, weight in model.named_parameters():
        if (".layers." in name or ".h." in name) and weight.ndim > 1 and not any(part in name for part in KEPT):
            weight.data = functional.dequantize_4bit(*functional.quantize_4bit(weight.data, quant_type="nf4"))
    return model


def assert_samples(sampler, model):
    sample = asyncio.run(sampler.generate(Request([5, 6], SamplingParams(max_new_tokens=20), 0)))
    wanted = tiny.logprobs(model, [5, 6], sample.ids)
    torch.testing.assert_close(torch.tensor(sample.logprobs), wanted, atol=1e-4, rtol=0)


@over(
    [
        *(fsdp(1, family, **ONLY) for family in ("qwen2", "gpt2", "gpt-oss", "nemotron-h")),
        fsdp(1, "qwen3", compile=True, gradient_checkpointing=True, **ONLY),
    ]
)
def test_a_4_bit_base_trains_and_samples_as_peft_does_on_the_rounded_weights(layout, head, tmp_path):
    model = ModelConfig(path=layout.path, dtype="float32", **NF4)

    def run():
        engine, reference = layout.engine(head, **NF4), Reference(layout.path, head)
        sampler = LocalSampler(engine.model)
        engine.export(tmp_path / "start")
        adapted = peft.PeftModel.from_pretrained(
            rounded(reference.model), tmp_path / "start/adapter", is_trainable=True
        )
        reference.weights = {name: x for name, x in adapted.eval().named_parameters() if x.requires_grad}
        reference.optimize()
        assert train(engine, head, 1, 2) == pytest.approx(reference.train(1, 2), rel=1e-4)
        assert_outputs(engine, reference, tiny.uneven_batch(0))
        sampler.load_weights(None, 1)
        assert_samples(sampler, reference.model)

        engine.save(tmp_path / "checkpoint")
        engine.export(tmp_path / "live")
        FsdpEngine.export_checkpoint(model, tmp_path / "checkpoint", tmp_path / "saved")
        merged = dict(adapted.merge_and_unload().named_parameters())
        exports = [tiny.reference(tmp_path / name).named_parameters() for name in ("live", "saved")]
        for weights in (engine.named_weights(), *exports):
            torch.testing.assert_close({name: x.cpu() for name, x in weights}, merged, atol=1e-4, rtol=0)

        further = replace(model, path=str(tmp_path / "live/adapter"), lora=LoraConfig())
        assert_samples(LocalSampler(load_model(further, tiny.device())), reference.model)
        with pytest.raises(ConfigError, match=r"would round away .* model\.path=.*live/adapter"):
            load_info(replace(model, path=str(tmp_path / "live")))

    layout.run(run)


@pytest.mark.fsdp
@pytest.mark.parametrize("head", [LANGUAGE, VALUE])
@pytest.mark.parametrize(
    "settings", [NF4, {"offload_optimizer": "always"}, NF4 | {"offload_optimizer": "always"}], ids=str
)
def test_the_estimate_counts_what_the_device_holds(head, settings):
    def run():
        engine = fsdp(1, "qwen3").engine(head, "bfloat16", **settings)
        train(engine, head, 1)
        backward(engine, head, 2)
        codes = [x for name, x in engine._weights.model.module.named_buffers() if ".nf4." in name]
        held = sum(x.nbytes for x in [*engine._weights.tensors(), *codes])
        memory = type(engine).estimate_memory(
            engine._info, engine._config, engine._device, torch.bfloat16, pass_tokens=1, response_tokens=1
        )
        # The estimate leaves out that the value head trains under LoRA, and computes in float32.
        assert held == pytest.approx(memory.weights + memory.gradients, abs=0 if head == LANGUAGE else 400)
        assert bool(memory.optimizer) != bool(memory.host)

    ranks.run(1, run)


@pytest.mark.fsdp
def test_loading_in_4_bits_never_holds_more_than_one_weight_unquantized(tmp_path, monkeypatch):

    alive, most, build = [], [], nf4.Nf4Weight.__init__

    def watched(self, weight, *arguments):
        alive.append(weakref.ref(weight))
        most.append(sum(reference() is not None for reference in alive))
        build(self, weight, *arguments)

    monkeypatch.setattr(nf4.Nf4Weight, "__init__", watched)
    path = published.save_wrapper(tmp_path, "mistral3")
    [(counts, names)] = ranks.run(
        1, lambda: (most, [*dict(load_model(ModelConfig(path=path, quantization="nf4")).module.named_parameters())])
    )
    assert counts == [1] * 14
    assert not any("proj" in name for name in names)


@over([fsdp(1), fsdp(2, **ONLY)])
@pytest.mark.parametrize(("dtype", "lora"), [("float32", None), ("bfloat16", None), ("bfloat16", LORA)])
def test_masters_in_host_memory_give_the_same_weights_and_checkpoints(layout, head, dtype, lora, tmp_path):
    def run():
        usual, hosted, resumed = (
            layout.engine(head, dtype, lora=lora, offload_optimizer=setting) for setting in (False, "always", "always")
        )
        assert train(hosted, head, 1, 2) == train(usual, head, 1, 2)
        hosted.offload(weights=False, optimizer=True)
        states = [x for state in hosted._optimizer._adam.state.values() for x in state.values()]
        assert all(x.is_cpu and x.untyped_storage().nbytes() for x in states)
        assert not {id(x.tensor) for x in hosted._trained.values()} & set(map(id, hosted._weights.tensors()))
        usual.save(tmp_path / "usual")
        resumed.load(tmp_path / "usual")
        for engine in (usual, hosted, resumed):
            backward(engine, head, 3)
        torch.testing.assert_close(dict(hosted.named_gradients()), dict(usual.named_gradients()))
        for engine in (usual, hosted, resumed):
            engine.optimizer_step()
        for engine in (hosted, resumed):
            torch.testing.assert_close(dict(engine.named_weights()), dict(usual.named_weights()), atol=1e-6, rtol=0)

    layout.run(run)


@pytest.mark.fsdp
def test_an_engine_refuses_4_bits_without_lora():
    with pytest.raises(ConfigError, match=r"model\.quantization=nf4 needs a model\.lora\.rank"):
        FsdpEngine(ModelConfig(path=tiny.model_path(), quantization="nf4"), EngineConfig())
