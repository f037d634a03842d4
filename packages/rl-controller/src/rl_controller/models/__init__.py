"""Loading and calling transformers models, as engines and samplers both do. Needs the `models` extra."""

from rl_controller.models.adapter import Adapter
from rl_controller.models.causal_lm import CausalLM
from rl_controller.models.device import Device
from rl_controller.models.info import ModelInfo
from rl_controller.models.loading import load_info, load_model, load_skeleton, load_tokenizer
from rl_controller.models.weights import read_weights

__all__ = [
    "Adapter",
    "CausalLM",
    "Device",
    "ModelInfo",
    "load_info",
    "load_model",
    "load_skeleton",
    "load_tokenizer",
    "read_weights",
]
