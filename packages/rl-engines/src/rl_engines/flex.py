"""Attention over a tree of packed tokens in one kernel: flex attention, with the tree as its block mask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rl_controller.models.fast_path import CAUSAL, Span, Variant, varying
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

    def __init__(self, tree: TreeAttention, spans: Iterable[Span], place: torch.device, shrunken: bool = False) -> None:
        """With `shrunken`, windows and chunks are so small that a trial crosses them. The graph is the same."""
        self._tree = tree
        self._ends, self._depths = (varying(send(torch.from_numpy(x).int(), place)) for x in (tree.ends, tree.depths))
        self._spans = {span: span.shrunken() if shrunken else span for span in spans}
        self._firsts = {span: varying(used.first(self._depths)) for span, used in self._spans.items()}
        self._lists = {span: block_lists(self._ends, self._depths, firsts) for span, firsts in self._firsts.items()}
        self._shared_bytes = _shared_bytes(place)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
    ) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return self._tree(layer, query, key, value, scale, variant._replace(span=self._spans[variant.span]))
        mask, options = self.mask(variant.span), kernel_options(self._shared_bytes, query.shape[-1], query.dtype)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        cap, sinks = variant.cap, variant.sinks

        def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            assert cap is not None
            return cap * (score / cap).tanh()

        arguments = query, key, value, None if cap is None else capped, mask, scale
        if sinks is None:
            output = flex_attention(*arguments, enable_gqa=True, kernel_options=options)
        else:
            wanted = AuxRequest(lse=True)
            output, totals = flex_attention(*arguments, enable_gqa=True, kernel_options=options, return_aux=wanted)
            assert totals.lse is not None
            output = (output * (totals.lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
        return output[0].transpose(0, 1)

    def mask(self, span: Span) -> BlockMask:
        ends, depths, firsts = self._ends, self._depths, self._firsts[span]
        limited = span.size > 0

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query < ends[key])
            return seen & (depths[key] >= firsts[query]) if limited else seen

        arguments: list[Any] = [(ends.shape[0], ends.shape[0]), *self._lists[span], (BLOCK, BLOCK), sees]
        return BlockMask(*arguments)


def block_lists(ends: Tensor, depths: Tensor, firsts: Tensor) -> list[Tensor]:
    """`BlockMask`'s eight tensors, from a few numbers for each block and with no mask over all pairs of tokens.

    `firsts` is the least depth that each query sees.
    """
    ends, depths, firsts = (x.view(-1, BLOCK) for x in (ends, depths, firsts))
    key = torch.arange(len(ends), device=ends.device)
    query = key[:, None]
    seen = (key <= query) & (ends.amax(1) > query * BLOCK)
    full = (key < query) & (ends.amin(1) >= (query + 1) * BLOCK)
    seen &= depths.amax(1) >= firsts.amin(1)[:, None]
    full &= depths.amin(1) >= firsts.amax(1)[:, None]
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
