"""LoRA on the `megatron` engine where it adapts little. test_lora.py and test_folders.py have its usual layouts."""

import pytest
import torch

from engine_contract import LANGUAGE, Layout, train
from rl_config import LoraConfig

pytestmark = pytest.mark.megatron


def test_a_part_of_a_fused_layer_on_one_stage_equals_the_fsdp_engine(tmp_path):
    lora = LoraConfig(rank=3, targets=["layers.0.self_attn.v_proj", "layers.0.mlp.up_proj"])

    def run(layout):
        engine = layout.engine(LANGUAGE, lora=lora)
        norms = train(engine, LANGUAGE, 1, 2)
        engine.save(tmp_path / layout.backend)
        engine.load(tmp_path / "fsdp")
        norms += train(engine, LANGUAGE, 3)
        return norms, {name: weight.cpu() for name, weight in engine.named_weights()}

    whole, split = Layout("fsdp", 1), Layout("megatron", 2, parallel={"pipeline": 2})
    [wanted] = whole.run(lambda: run(whole))
    torch.testing.assert_close(split.run(lambda: run(split)), [wanted] * 2, atol=1e-4, rtol=1e-4)


def test_in_bfloat16_only_the_factors_are_float32_and_have_gradients():
    layout, lora = Layout("megatron", 1, "qwen3-moe"), LoraConfig(rank=3)

    def check():
        exact, rounded = (layout.engine(LANGUAGE, dtype, lora=lora) for dtype in ("float32", "bfloat16"))
        assert train(rounded, LANGUAGE, 1, 2) == pytest.approx(train(exact, LANGUAGE, 1, 2), rel=0.2)
        for name, parameter in rounded._model.stages[0].named_parameters():
            wanted = (torch.float32, True) if ".lora." in name else (torch.bfloat16, False)
            assert (parameter.dtype, hasattr(parameter, "main_grad")) == wanted
        assert {weight.dtype for _, weight in rounded.named_weights(master=False)} == {torch.bfloat16}

    layout.run(check)
