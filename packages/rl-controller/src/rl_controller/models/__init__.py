"""Loading and calling transformers models, as engines and samplers both do. Needs the `models` extra.

Users may rely on the names that the manual shows. The others are for the rl-stack packages, as are `compat`,
`fast_path` and `vision`, and may change in any release.
"""

from rl_controller.models.adapter import Adapter
from rl_controller.models.causal_lm import CausalLM, agree
from rl_controller.models.device import Device
from rl_controller.models.families import FAMILIES
from rl_controller.models.folder import copy_files, write_config, write_json
from rl_controller.models.info import ModelInfo, repeated_blocks
from rl_controller.models.loading import load_info, load_model, load_skeleton, load_tokenizer, loading, model_class
from rl_controller.models.opening import opened, opening_ids
from rl_controller.models.source import (
    ADAPTER_FOLDER,
    TOKENIZER_PATTERNS,
    content_checksums,
    exact_dtype,
    hub_commit,
    matches,
    source_folder,
)
from rl_controller.models.tensor_files import TensorFile
from rl_controller.models.vision.processor import Processor
from rl_controller.models.weights import Naming, StoredTensors, by_layer, read_weights, stored_layers

__all__ = [
    "ADAPTER_FOLDER",
    "FAMILIES",
    "TOKENIZER_PATTERNS",
    "Adapter",
    "CausalLM",
    "Device",
    "ModelInfo",
    "Naming",
    "Processor",
    "StoredTensors",
    "TensorFile",
    "agree",
    "by_layer",
    "content_checksums",
    "copy_files",
    "exact_dtype",
    "hub_commit",
    "load_info",
    "load_model",
    "load_skeleton",
    "load_tokenizer",
    "loading",
    "matches",
    "model_class",
    "opened",
    "opening_ids",
    "read_weights",
    "repeated_blocks",
    "source_folder",
    "stored_layers",
    "write_config",
    "write_json",
]
