"""Imports here what every forked rank would otherwise import by itself."""

import importlib

import pytest
import torch._dynamo
import torch.distributed.fsdp
from torch.nn.attention import flex_attention

from rl_controller.models.fast_path import compiling
from rl_engines import flex
from rl_engines.megatron.runtime import import_megatron

# Not VeOmni itself, since tests watch what its import does.
_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_omni", "qwen3_omni_moe")
_USED_BY_VEOMNI = [
    "peft",
    "transformers.video_processing_utils",
    *(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES),
]


@pytest.fixture(autouse=True)
def _libraries(request):
    if request.node.get_closest_marker("megatron"):
        import_megatron()
    if request.node.get_closest_marker("veomni"):
        for name in _USED_BY_VEOMNI:
            importlib.import_module(name)


@pytest.fixture(autouse=True)
def _traced(monkeypatch):
    """Without a GPU, a layout with `compile` traces a GPU's graphs and runs torch's reference for flex attention."""
    if not torch.cuda.device_count():
        monkeypatch.setattr(compiling, "BACKEND", "eager")
        monkeypatch.setattr(flex, "DEVICES", ("cpu",))
        monkeypatch.setattr(flex_attention, "_validate_device", lambda query, key, value: None)
        monkeypatch.setattr(compiling.Compiled, "give_way", lambda _, reason: pytest.fail(f"It gave way: {reason}"))
