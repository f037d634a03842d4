"""Reads weights that were published in FP8 or MXFP4 as plain ones, which is how they train.

transformers' own loaders keep them quantized on some devices, and then fetch kernels from the hub.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Scales for activations and the cache, which mean nothing beside plain weights.
_UNUSED = ("activation_scale", "input_scale", "input_scale_ub", "qscale_act", "k_scale", "v_scale", "kv_scale")


def quantization_of(config: Any) -> dict[str, Any]:
    """A transformers configuration's `quantization_config`, which is empty for a plain model."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None) or {}
    return dict(settings)


def can_dequantize(settings: Mapping[str, Any]) -> bool:
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return settings.get("format") == "float-quantized"
    return method in ("fp8", "fbgemm_fp8", "mxfp4")


def plain_keys(keys: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each key that the unquantized model would have, the stored ones: its values, and then any scales."""
    plain: dict[str, tuple[str, ...]] = {}
    for key in keys:
        module, _, name = key.rpartition(".")
        if name.endswith("_blocks"):
            plain_key = key.removesuffix("_blocks")
            scales = [f"{plain_key}_scales"]
        else:
            plain_key, scales = key, [f"{key}_scale_inv", f"{key}_scale"]
            if name == "weight":
                scales += [f"{module}.qscale_weight", f"{module}.scale"]
        if not name.endswith(_UNUSED):
            plain[plain_key] = (key, *[scale for scale in scales if scale in keys][:1])
    taken = {scale for _, *scales in plain.values() for scale in scales}
    return {key: stored for key, stored in plain.items() if key not in taken}


def dequantized(key: str, settings: Mapping[str, Any], values: Tensor, scales: Tensor | None = None) -> Tensor:
    """The tensor that is stored under `key`, in a type that holds it exactly."""
    packed = key.endswith("_blocks")
    if scales is None:
        if packed or values.dtype in _FP8:
            raise ValueError(f"It lacks the scales of {key}.")
        return values
    if packed:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(values, scales, dtype=torch.bfloat16)
    if values.dtype not in _FP8:
        raise ValueError(f"{key} has scales, but its type is {values.dtype}, and not FP8.")
    # A byte is a power of two.
    factors = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    # One scale may serve a whole matrix, a row or a block.
    factors = factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim))
    for axis, block in zip((-2, -1), settings.get("weight_block_size") or (None, None), strict=True):
        size, count = values.shape[axis], factors.shape[axis]
        if count in (1, size):
            continue
        if not block or -(-size // block) != count:
            block = size // count
            if size % count:
                raise ValueError(f"The scales of {key} have the shape {[*scales.shape]}, which doesn't fit it.")
        factors = factors.repeat_interleave(block, axis).narrow(axis, 0, size)
    return values.float().mul_(factors)
