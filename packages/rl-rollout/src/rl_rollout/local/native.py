"""The runner for a CPU with a C++ compiler, whose decoding attention reads the pages where they lie."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rl_controller.models import CausalLM
from rl_rollout.local.cache import LayerCache
from rl_rollout.local.gathered import GatheringRunner
from rl_rollout.local.layout import Layout
from rl_rollout.local.pages import PAGE
from rl_rollout.local.runner import PagedAttention

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-mprefer-vector-width=512", "-fopenmp", "-shared", "-fPIC"]


class NativeRunner(GatheringRunner):
    """Compiling takes about a second. Nothing is kept on disk, where another kind of processor might find it."""

    def __init__(self, model: CausalLM, max_rows: int, max_bytes: int) -> None:
        super().__init__(model, max_rows, max_bytes)
        self.cache.transpose_keys()
        shapes = {(keys.shape[1], keys.shape[3], values.shape[3]) for keys, values, _ in self.cache.layers}
        (key_heads, key_size, value_size), (heads, _) = min(shapes), min(self.cache.query_heads)
        if len(shapes) > 1 or len(self.cache.query_heads) > 1 or key_size % 2 or value_size % PAGE:
            raise ValueError(f"they need layers that are alike, with a head size that {PAGE} divides")
        self._attend = _compile(
            PAGE=PAGE,
            KEY_HEADS=key_heads,
            GROUP=heads // key_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            BFLOAT16={torch.float32: 0, torch.bfloat16: 1}[model.dtype],
        )

    def _decoding(self, layout: Layout) -> PagedAttention:
        prompt, own = layout.prompt, layout.own
        tables = np.concatenate([prompt.tables.ravel(), own.tables.ravel()], dtype=np.int64)
        prompt_starts = np.repeat(np.arange(len(prompt.counts)) * prompt.tables.shape[1], prompt.counts)
        own_starts = prompt.tables.size + np.arange(len(own.counts)) * own.tables.shape[1]
        rows = np.stack([layout.slots[0], prompt_starts, prompt.seen[0], own_starts, own.seen[0]], 1, dtype=np.int64)

        def attend(cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (query, key, value))
            output = query.new_empty(*query.shape[:2], value.shape[2])
            self._attend(
                *(rows.ctypes.data, len(rows), tables.ctypes.data, cache.keys.data_ptr(), cache.values.data_ptr()),
                *(query.data_ptr(), query.stride(0), key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)),
                *(output.data_ptr(), scale, torch.get_num_threads()),
            )
            return output

        return attend


def _compile(**sizes: int) -> Callable[..., None]:
    with tempfile.TemporaryDirectory() as folder:
        library, defines = Path(folder, "attention.so"), [f"-D{name}={size}" for name, size in sizes.items()]
        command = [os.environ.get("CXX", "g++"), *_FLAGS, *defines, Path(__file__).with_suffix(".cpp"), "-o", library]
        compiler = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
        if compiler.returncode:
            raise RuntimeError(next((line for line in compiler.stderr.splitlines() if "error" in line), compiler.stderr))
        function = ctypes.CDLL(str(library)).attend
    address, number = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [address, number, *[address] * 3, *[address, number] * 3, address, ctypes.c_float, ctypes.c_int]
    function.restype = None
    return function
