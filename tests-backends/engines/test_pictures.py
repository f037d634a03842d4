"""Vision-language models on each engine, against plain transformers."""

import pytest
import torch

import engine_contract as contract
import tiny
import tiny_vision
from engine_contract import LANGUAGE, VALUE, Layout
from rl_config import ConfigError, EngineConfig, LoraConfig, ModelConfig
from rl_controller.models import load_info
from rl_engines import EngineRegistry
from rl_engines.value_head import initial_value_head

SPLIT, RECOMPUTED = {"sequence": 2}, {"gradient_checkpointing": True}


class Reference(contract.Reference):
    def __init__(self, path, head):
        self.model, self.head = tiny_vision.reference(path), head
        self.weights = dict(self.model.named_parameters())
        if head == VALUE:
            self.weights.pop("lm_head.weight", None)
            self.weights |= {name: x.requires_grad_() for name, x in initial_value_head(32).items()}

    def scores(self, batch):
        rows = []
        for inputs, response in zip(batch["inputs"], batch.rows("response_ids"), strict=True):
            logits, hidden = tiny_vision.outputs(self.model, inputs, response.tolist())
            if self.head == VALUE:
                rows.append(self.weights["score.weight"] @ hidden.T + self.weights["score.bias"])
            else:
                full = (logits / contract.TEMPERATURE).log_softmax(-1)
                rows.append(torch.stack([full[range(len(response)), response], -(full.exp() * full).sum(-1)]))
        return torch.cat(rows, dim=1) * batch.flat("loss_mask")


def prepared(layout):
    layout.folder = tiny_vision.model_path(layout.family)
    # Of two data ranks the second has no picture, and so has one of the passes under any layout.
    return tiny_vision.batch(layout.family, [0, 1, 2, 3, 3, 3])


@contract.over(
    [
        Layout("fsdp", 1, "qwen2_vl", heads=[LANGUAGE]),
        Layout("fsdp", 2, "idefics3", options=RECOMPUTED, heads=[LANGUAGE]),
        Layout("fsdp", 2, "qwen3_vl"),
        Layout("fsdp", 2, "qwen2_5_vl", SPLIT, heads=[LANGUAGE]),
        Layout("veomni", 2, "qwen3_vl", SPLIT, RECOMPUTED),
        Layout("veomni", 2, "qwen2_5_vl", heads=[VALUE]),
    ]
)
def test_scores_and_gradients_equal_those_of_transformers(layout, head):
    batch = prepared(layout)

    def check():
        engine, reference = layout.engine(head, max_tokens_per_micro_batch=70), Reference(layout.path, head)
        contract.assert_outputs(engine, reference, own := contract.share(engine, batch))
        engine.forward_backward(own, contract.loss, **contract.settings(head))
        reference.backward(batch)
        contract.assert_gradients(engine, reference)

    layout.run(check)


@pytest.mark.fsdp
def test_a_groups_pictures_are_encoded_once():
    layout = Layout("fsdp", 1, "qwen3_vl")
    batch = prepared(layout)[:4].repeat(2, interleave=False)

    def check():
        engine, calls = layout.engine(LANGUAGE), []
        engine.model.module.model.visual.register_forward_hook(lambda *_: calls.append(1))
        engine.forward_backward(batch, contract.loss, **contract.settings(LANGUAGE))
        assert len(calls) == 2

    layout.run(check)


@pytest.mark.fsdp
def test_an_adapter_trains_the_tower_too_and_its_export_loads_in_transformers(tmp_path):
    layout = Layout("fsdp", 2, "qwen2_5_vl")
    batch = prepared(layout)

    def check():
        engine = layout.engine(LANGUAGE, lora=LoraConfig(rank=2))
        engine.forward_backward(own := contract.share(engine, batch), contract.loss, **contract.settings(LANGUAGE))
        engine.optimizer_step()
        engine.export(tmp_path)
        before, after = (Reference(path, LANGUAGE) for path in (layout.path, tmp_path))
        contract.assert_outputs(engine, after, own)
        name = "model.visual.blocks.0.attn.qkv.weight"
        assert not torch.equal(before.weights[name], after.weights[name])

    layout.run(check)


@pytest.mark.fsdp
def test_pictures_are_refused_by_a_text_model_and_their_model_by_megatron():
    batch = tiny.uneven_batch(0)
    batch.non_tensor_batch["media"] = [tiny_vision.prompts()[0][1]] * len(batch)
    layout = Layout("fsdp", 1)

    def check():
        with pytest.raises(ValueError, match="pictures, which a llama model can't take"):
            layout.engine(LANGUAGE).forward(batch)

    layout.run(check)
    info = load_info(ModelConfig(path=tiny_vision.model_path()))
    with pytest.raises(ConfigError, match="backend=megatron can't run this model: its family is qwen3_vl"):
        EngineRegistry.get_engine_cls(LANGUAGE, "megatron", "cpu").check(info, EngineConfig(backend="megatron"))
