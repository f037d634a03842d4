"""Loading and calling transformers models, as engines and samplers both do. Needs the `models` extra.

What is not in `__all__` is for the other rl-stack packages, and may change.
"""

from rl_controller.models.adapter import Adapter as Adapter
from rl_controller.models.causal_lm import CausalLM as CausalLM
from rl_controller.models.device import Device
from rl_controller.models.info import ModelInfo as ModelInfo
from rl_controller.models.loading import load_info, load_model, load_tokenizer
from rl_controller.models.loading import load_skeleton as load_skeleton
from rl_controller.models.weights import read_weights as read_weights

__all__ = ["Device", "load_info", "load_model", "load_tokenizer"]
