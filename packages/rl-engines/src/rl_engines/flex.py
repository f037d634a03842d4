"""Attention over a tree of packed tokens in one kernel: flex attention, with the tree as its block mask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rl_controller.models.fast_path import varying
from rl_engines.attention import TreeAttention
from rl_engines.transfer import send

BLOCK = 128
SHORTEST = 2 * BLOCK
"""A single block would get a graph of its own."""
DEVICES = ("cuda",)
"""Elsewhere flex attention has no backward pass."""


class FlexTree:
    """In a compiled graph it is one kernel that copies no keys. Called outside one, it is the tree's own attention.

    The row must be padded to whole blocks.
    """

    def __init__(self, tree: TreeAttention, windows: Iterable[int | None], place: torch.device) -> None:
        self._tree = tree
        self._ends, self._depths = (varying(send(torch.from_numpy(x).int(), place)) for x in (tree.ends, tree.depths))
        self._lists = {window: block_lists(self._ends, self._depths, window) for window in set(windows)}
        self._shared_bytes = _shared_bytes(place)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return self._tree(layer, query, key, value, scale, window)
        mask, options = self.mask(window), kernel_options(self._shared_bytes, query.shape[-1], query.dtype)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        output: Any = flex_attention(query, key, value, None, mask, scale, enable_gqa=True, kernel_options=options)
        result: Tensor = output[0].transpose(0, 1)
        return result

    def mask(self, window: int | None) -> BlockMask:
        ends, depths = self._ends, self._depths

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query < ends[key])
            return seen if window is None else seen & (depths[query] - depths[key] < window)

        arguments: list[Any] = [(ends.shape[0], ends.shape[0]), *self._lists[window], (BLOCK, BLOCK), sees]
        return BlockMask(*arguments)


def block_lists(ends: Tensor, depths: Tensor, window: int | None) -> list[Tensor]:
    """`BlockMask`'s eight tensors, from a few numbers for each block and with no mask over all pairs of tokens."""
    ends, depths = ends.view(-1, BLOCK), depths.view(-1, BLOCK)
    key = torch.arange(len(ends), device=ends.device)
    query = key[:, None]
    seen = (key <= query) & (ends.amax(1) > query * BLOCK)
    full = (key < query) & (ends.amin(1) >= (query + 1) * BLOCK)
    if window is not None:
        lowest, highest = depths.aminmax(dim=1)
        seen &= lowest[:, None] - highest < window
        full &= highest[:, None] - lowest < window
    partial, lists = seen & ~full, []
    for blocks in (partial, full, partial.T, full.T):
        chosen = blocks.int().contiguous()[None, None]
        indices = chosen.argsort(dim=-1, descending=True, stable=True).int()
        lists += [varying(chosen.sum(-1, dtype=torch.int32), 2), varying(indices, 2, 3)]
    return lists


def kernel_options(shared_bytes: int, head_size: int, dtype: torch.dtype) -> Any:
    """torch tunes its tiles for an A100 or later, whose 163 KiB of shared memory a consumer card doesn't have."""
    # The first keeps short rows from a kernel of their own, and the second leaves out the checks of bounds.
    options: dict[str, Any] = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
    if shared_bytes < 160 * 1024:
        side = 64 if head_size * dtype.itemsize <= 256 else 32
        options |= {"fwd_BLOCK_M": side, "fwd_BLOCK_N": side, "fwd_num_stages": 2, "fwd_num_warps": 4}
        if dtype != torch.float32:
            options |= {f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")} | {"bwd_num_stages": 2}
    return options


def _shared_bytes(place: torch.device) -> int:
    if place.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(place)  # torch's annotations lack this one.
    return int(properties.shared_memory_per_block_optin)
