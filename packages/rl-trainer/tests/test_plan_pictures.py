"""A vision tower's part in a plan."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, Qwen3VLConfig

import tiny_vision
from rl_config import load_config
from rl_controller.models.vision import Tower
from rl_trainer.planning.summary import summarize


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_the_estimate_is_near_what_the_towers_layers_keep_for_the_backward_pass(family):
    model = AutoModelForImageTextToText.from_pretrained(tiny_vision.model_path(family), dtype=torch.bfloat16)
    layers = model.model.vision_model.encoder.layers if family == "idefics3" else model.model.visual.blocks
    inputs, kept = tiny_vision.prompts(family)[0][2], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    counting = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: counting.__enter__())
        layer.register_forward_hook(lambda *_: counting.__exit__())
    tiny_vision.outputs(model, inputs, [5])
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    measured = sum(storage.nbytes() for place, storage in kept.items() if place not in weights)

    tokens = int((inputs["input_ids"] == tiny_vision.IMAGE).sum())
    assert 0.8 < Tower.of(model.config).activation_bytes(tokens, 2, backward=True) / measured < 1.5


def test_a_deeper_tower_takes_more_activations(tmp_path):
    def activations(depth):
        text = {"num_hidden_layers": 2, "rope_parameters": {"rope_type": "default", "mrope_section": [24, 20, 20]}}
        Qwen3VLConfig(text_config=text, vision_config={"depth": depth}).save_pretrained(tmp_path / str(depth))
        settings = ["cluster.device=cuda", "cluster.device_memory_gib=79", "rollout.backend=local"]
        settings += ["trainer.prompts_per_step=1", "actor.options.gradient_checkpointing=false"]
        (usage,) = summarize(load_config(None, [f"model.path={tmp_path / str(depth)}", *settings]))["memory"]
        return usage["parts_gib"]["activations"]

    # A prompt of 1,024 tokens may be 4,096 patches, each of which keeps about 50 kB in a layer.
    assert activations(27) - activations(17) == pytest.approx(10 * 4096 * 50e3 / 2**30, rel=0.1)
