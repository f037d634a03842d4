"""Private names of torch, for code that must load without transformers. The others are in `models.compat`."""

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import Store, distributed_c10d  # type: ignore[attr-defined]


def wrap_rendezvous(wrapper: Callable[..., Store]) -> None:
    """`init_process_group` gets its store from `wrapper(usual, host, port, rank, size, timeout, ...)`."""
    # The package has a function of the module's name.
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    usual = rendezvous._create_c10d_store
    rendezvous._create_c10d_store = lambda *args, **kwargs: wrapper(usual, *args, **kwargs)


def replace_picklers(pickler: Any, unpickler: Any) -> None:
    """Those of `all_gather_object`, `broadcast_object_list` and the other collectives of objects."""
    distributed_c10d._pickler, distributed_c10d._unpickler = pickler, unpickler


@contextlib.contextmanager
def without_expandable_segments() -> Iterator[None]:
    """What is allocated inside lies in a segment of fixed size, whatever `PYTORCH_ALLOC_CONF` says."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        settings = torch._C._accelerator_getAllocatorSettings()
    else:
        settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    # Setting one option resets some others, so all are given again.
    fixed, changes = re.subn(r"(?<=expandable_segments)(\s*:\s*)True", r"\1False", settings)
    if not changes:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
