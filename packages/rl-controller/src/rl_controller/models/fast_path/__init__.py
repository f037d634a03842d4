"""What runs a transformers model on packed tokens: our attention, fused layers and compilation."""

from rl_controller.models.fast_path.attention import KEYWORD, Attention, causal_attention, fused_attention
from rl_controller.models.fast_path.compiling import Compiled, varying, worth_compiling
from rl_controller.models.fast_path.lean import (
    LeanLayer,
    Projections,
    after_attention,
    before_attention,
    is_stock,
    rms_norm,
    rotate,
)
from rl_controller.models.fast_path.products import scores_of

__all__ = [
    "KEYWORD",
    "Attention",
    "Compiled",
    "LeanLayer",
    "Projections",
    "after_attention",
    "before_attention",
    "causal_attention",
    "fused_attention",
    "is_stock",
    "rms_norm",
    "rotate",
    "scores_of",
    "varying",
    "worth_compiling",
]
