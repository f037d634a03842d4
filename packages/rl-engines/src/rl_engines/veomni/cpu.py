"""What VeOmni needs to run on a CPU over gloo. Nothing here is called for another device."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

_TRITON_KERNELS = "veomni.ops.kernels.moe._kernels.kernel.group_gemm"


def adapt_library() -> None:
    # VeOmni puts the weights on any accelerator that it finds, whichever device was asked for.
    found = vars(importlib.import_module("veomni.utils.device"))
    found.update(IS_CUDA_AVAILABLE=False, IS_NPU_AVAILABLE=False, IS_MLU_AVAILABLE=False)

    # The expert dispatch imports kernels that we don't call, and their import asks which GPU this is.
    unused: Any = SimpleNamespace(group_gemm_same_mn=None, group_gemm_same_nk=None)
    sys.modules.setdefault(_TRITON_KERNELS, unused)
    dispatch = vars(importlib.import_module("veomni.distributed.moe.moe_layer"))
    dispatch["dist"] = SimpleNamespace(get_rank=dist.get_rank, all_gather_into_tensor=_gather_stacked)


def adapt_experts(experts: Any, shards: int) -> None:
    """For one layer's experts under expert parallel, of which this rank's are sharded over `shards` ranks.

    gloo can't scale while it sums, so FSDP is told to divide afterwards. Over one rank it would then divide twice.
    """
    experts.set_force_sum_reduction_for_comms(shards > 1)


def _gather_stacked(output: Tensor, local: Tensor, group: dist.ProcessGroup) -> None:
    """gloo gathers into a concatenation, but not into a stack."""
    dist.all_gather(list(output), local, group)
