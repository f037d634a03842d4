"""Lets VeOmni 0.1.12, which was written for transformers 5.9, load beside a later one. It applies on every device."""

import contextlib
import importlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from unittest.mock import patch

from transformers import integrations
from transformers.integrations import hub_kernels
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.modeling_outputs import CausalLMOutputWithPast

# VeOmni subclasses these at import. The stand-ins don't make its multimodal models work.
_REMOVED_OUTPUTS = {
    "qwen2_vl": "Qwen2VLCausalLMOutputWithPast",
    "qwen2_5_vl": "Qwen2_5_VLCausalLMOutputWithPast",
    "qwen3_vl": "Qwen3VLCausalLMOutputWithPast",
    "qwen2_5_omni": "Qwen2_5OmniThinkerCausalLMOutputWithPast",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerCausalLMOutputWithPast",
}
_REPLACED_BY_VEOMNI = [
    (hub_kernels, "load_and_register_attn_kernel"),
    (logging.Logger, "info_once"),
    (logging.Logger, "warning_once"),
]


@contextlib.contextmanager
def loading_veomni() -> Iterator[None]:
    """Surrounds imports of VeOmni and its model builder, which imports more.

    What either they or we replace in transformers is put back, because a sampler's model may share the process.
    """
    os.environ.setdefault("VEOMNI_VERBOSITY", "ERROR")
    os.environ["MODELING_BACKEND"] = "veomni"  # Its other value gives transformers' models, which can't divide experts.
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        for family, name in _REMOVED_OUTPUTS.items():
            module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            enter(patch.object(module, name, getattr(module, name, CausalLMOutputWithPast), create=True))
        # It marks functions that a kernel from the Hub may replace, and rejects the way that VeOmni calls it.
        enter(patch.object(integrations, "use_kernelized_func", lambda *_: lambda cls: cls))
        for owner, name in _REPLACED_BY_VEOMNI:
            enter(patch.object(owner, name, getattr(owner, name)))
        stack.callback(LOSS_MAPPING.update, dict(LOSS_MAPPING))
        # transformers prints a complaint for each argument that VeOmni's models leave undocumented.
        enter(contextlib.redirect_stdout(io.StringIO()))
        importlib.import_module("veomni")
        _quieten()
        yield


def _quieten() -> None:
    # VeOmni's own handler writes to stdout, where results go.
    logging.getLogger("veomni").handlers = [logging.StreamHandler()]
    # A user can do nothing about the deprecated calls that it makes.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"veomni\.")
    warnings.filterwarnings("ignore", "Slicing a flattened dim from root mesh")
    for name in ("modeling_utils", "utils.generic"):
        logging.getLogger(f"transformers.{name}").addFilter(_not_about_old_arguments)


def _not_about_old_arguments(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(("`torch_dtype` is deprecated", "`past_key_values`/`cache_params` are"))
