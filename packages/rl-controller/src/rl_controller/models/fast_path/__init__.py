"""What runs a transformers model on packed tokens: our attention and recurrences, fused layers and compilation."""

from rl_controller.models.fast_path.attention import KEYWORD, Attention, causal_attention, fused_attention
from rl_controller.models.fast_path.compiling import Compiled, varying, worth_compiling
from rl_controller.models.fast_path.convolution import Windows
from rl_controller.models.fast_path.lean import (
    LeanLayer,
    Projections,
    after_attention,
    before_attention,
    is_stock,
    rotate,
)
from rl_controller.models.fast_path.norms import FusedNorm, form_of, rms_norm
from rl_controller.models.fast_path.products import CAUSAL, Variant, scores_of, softmax_with_sinks
from rl_controller.models.fast_path.recurrence import Recurrence, ScanInputs
from rl_controller.models.fast_path.runs import Runs, ranges, upload
from rl_controller.models.fast_path.scan import scan_runs
from rl_controller.models.fast_path.spans import FULL, Span
from rl_controller.models.fast_path.tree import TreeRecurrence

__all__ = [
    "CAUSAL",
    "FULL",
    "KEYWORD",
    "Attention",
    "Compiled",
    "FusedNorm",
    "LeanLayer",
    "Projections",
    "Recurrence",
    "Runs",
    "ScanInputs",
    "Span",
    "TreeRecurrence",
    "Variant",
    "Windows",
    "after_attention",
    "before_attention",
    "causal_attention",
    "form_of",
    "fused_attention",
    "is_stock",
    "ranges",
    "rms_norm",
    "rotate",
    "scan_runs",
    "scores_of",
    "softmax_with_sinks",
    "upload",
    "varying",
    "worth_compiling",
]
