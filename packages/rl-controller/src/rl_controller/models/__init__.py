"""Loading and calling transformers models, as engines and samplers both do. Needs the `models` extra.

Users may rely on the names that the manual shows. The others are for the rl-stack packages, as are `compat`,
`fast_path` and `vision`, and may change in any release.
"""

from rl_controller.models.adapter import Adapter
from rl_controller.models.adapter_files import peft_settings, write_updates
from rl_controller.models.causal_lm import CausalLM, agree
from rl_controller.models.dequantizing import quantization_of
from rl_controller.models.derived import call_with_derived, derive
from rl_controller.models.device import Device
from rl_controller.models.families import FAMILIES, family_of
from rl_controller.models.folder import copy_files, write_config, write_json
from rl_controller.models.info import ModelInfo, repeated_blocks
from rl_controller.models.loaders import load_info, load_model, load_module, load_tokenizer, quantized_names
from rl_controller.models.matrices import Update
from rl_controller.models.naming import Naming, by_layer
from rl_controller.models.nf4 import (
    NF4_BYTES,
    Nf4Weight,
    base_weight,
    import_bitsandbytes,
    quantized_weights,
    rounded_to_nf4,
)
from rl_controller.models.opening import opened, opening_ids
from rl_controller.models.skeleton import compute_buffers, is_dequantized, load_skeleton, published_config
from rl_controller.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    TOKENIZER_PATTERNS,
    adapter_file,
    adapter_settings,
    base_of,
    content_checksums,
    exact_dtype,
    hub_commit,
    is_merged,
    loading,
    matches,
    source_folder,
)
from rl_controller.models.tensor_files import TensorFile
from rl_controller.models.vision.processor import Processor
from rl_controller.models.weights import StoredForm, StoredTensors, read_weights, unreadable
from rl_controller.models.wrappers import dropped_towers, is_wrapper, model_class

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_FOLDER",
    "FAMILIES",
    "NF4_BYTES",
    "TOKENIZER_PATTERNS",
    "Adapter",
    "CausalLM",
    "Device",
    "ModelInfo",
    "Naming",
    "Nf4Weight",
    "Processor",
    "StoredForm",
    "StoredTensors",
    "TensorFile",
    "Update",
    "adapter_file",
    "adapter_settings",
    "agree",
    "base_of",
    "base_weight",
    "by_layer",
    "call_with_derived",
    "compute_buffers",
    "content_checksums",
    "copy_files",
    "derive",
    "dropped_towers",
    "exact_dtype",
    "family_of",
    "hub_commit",
    "import_bitsandbytes",
    "is_dequantized",
    "is_merged",
    "is_wrapper",
    "load_info",
    "load_model",
    "load_module",
    "load_skeleton",
    "load_tokenizer",
    "loading",
    "matches",
    "model_class",
    "opened",
    "opening_ids",
    "peft_settings",
    "published_config",
    "quantization_of",
    "quantized_names",
    "quantized_weights",
    "read_weights",
    "repeated_blocks",
    "rounded_to_nf4",
    "source_folder",
    "unreadable",
    "write_config",
    "write_json",
    "write_updates",
]
