"""LoRA on Megatron's linear layers. The factors have the names and shapes that they have on the other engines.

Where a matrix is split over tensor ranks, so is the factor on that side, and the other factor is replicated. What
ranks exchange for the adapter is only as wide as its rank.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather_tokens
from megatron.core.tensor_parallel import reduce_scatter_to_sequence_parallel_region as sum_and_split_tokens
from torch import Tensor, nn

from rl_controller.models import Adapter, compat
from rl_engines import lora
from rl_engines.megatron.blocks import Block, cut_from
from rl_engines.megatron.experts import GroupedLinear
from rl_engines.megatron.replicated import sum_over_tensor_ranks

# A grouped product needs rows of whole 16 bytes.
_ALIGNMENT = 8


class StageAdapter:
    """Freezes this rank's stages, but for a value head, and adds their part of the adapter in float32.

    Attributes:
        blocks: Those of the factors. Their values are not yet set.
    """

    def __init__(self, adapter: Adapter, stages: list[Any], base: Mapping[str, Block]) -> None:
        self._adapter, self._changes = adapter, list[_Change]()
        self.blocks: dict[str, Block] = {}
        adapted: dict[Tensor, list[Block]] = defaultdict(list)
        for name, block in base.items():
            if not name.startswith("score."):
                block.parameters[0].requires_grad_(False)
            if name in adapter.matrices:
                adapted[block.parameters[0]].append(block)
        for stage in stages:
            for layer in list(stage.modules()):
                if blocks := adapted.get(getattr(layer, "weight", None)):  # type: ignore[arg-type]
                    factors = [self._factors(block, stage.config) for block in blocks]
                    layer.lora = change = _Change(blocks, factors, adapter.scale)
                    layer.register_forward_hook(change.add)
                    self._changes.append(change)

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """Inside, the stages compute what they did before any training."""
        if not self._adapter.start:
            with self._switched_off():
                yield
            return
        initial = lora.initial_adapter(self._adapter)
        kept = {name: block.parameters[0].detach().clone() for name, block in self.blocks.items()}
        for name, block in self.blocks.items():
            block.write(cut_from(initial[name]))
        try:
            yield
        finally:
            for name, block in self.blocks.items():
                block.parameters[0].detach().copy_(kept[name])

    @contextlib.contextmanager
    def _switched_off(self) -> Iterator[None]:
        for change in self._changes:
            change.enabled = False
        try:
            yield
        finally:
            for change in self._changes:
                change.enabled = True

    def _factors(self, base: Block, config: Any) -> tuple[nn.Parameter, ...]:
        weight, shapes = base.parameters[0], lora.factor_shapes(self._adapter, base.name)
        splits = (True, True) if weight.ndim == 3 else (base.axis == 1, base.axis == 0)
        factors = []
        for (name, shape), split in zip(shapes.items(), splits, strict=True):
            block = Block(name, shape, [], base.axis, base.group if split else None)
            factor = nn.Parameter(torch.zeros(block.shape, device=weight.device))
            vars(factor)["allreduce"] = getattr(weight, "allreduce", True)
            if block.group is None:
                sum_over_tensor_ranks(factor, config)
            block.parameters.append(factor)
            self.blocks[name] = block
            factors.append(factor)
        return tuple(factors)


class _Change(nn.Module):
    """What the adapter adds to one layer's output. A fused layer has a pair of factors for each adapted part."""

    def __init__(self, blocks: list[Block], factors: list[tuple[nn.Parameter, ...]], scale: float) -> None:
        super().__init__()
        self.downs, self.ups = (nn.ParameterList(side) for side in zip(*factors, strict=True))
        self.enabled, self._blocks, self._scale = True, blocks, scale

    def add(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Any) -> Any:
        """The layer's forward hook. Megatron's layers return their bias too."""
        if not self.enabled:
            return output
        change = self._of_experts(*arguments) if isinstance(layer, GroupedLinear) else self._of_linear(arguments[0])
        if isinstance(output, Tensor):
            return output.add(change, alpha=self._scale)
        return output[0].add(change, alpha=self._scale), output[1]

    def _of_experts(self, tokens: Tensor, ends: Tensor) -> Tensor:
        padding = 0, -self.ups[0].shape[-1] % _ALIGNMENT
        down, up = (F.pad(factor.to(tokens.dtype), padding) for factor in (self.downs[0], self.ups[0]))
        return compat.grouped_linear(compat.grouped_linear(tokens, down.mT, ends), up, ends)

    def _of_linear(self, hidden: Tensor) -> Tensor:
        base = self._blocks[0]
        narrow = F.linear(hidden, torch.cat(list(self.downs)).to(hidden.dtype))
        if base.group is not None:
            narrow = sum_and_split_tokens(narrow) if base.axis == 1 else gather_tokens(narrow)
        pairs = zip(narrow.chunk(len(self.ups), dim=-1), self.ups, strict=True)
        changes = [F.linear(part, up.to(hidden.dtype)) for part, up in pairs]
        runs, sizes, _ = base.stacked
        if len(sizes) < 2:
            return changes[0]
        parts = [narrow.new_zeros(()).expand(*narrow.shape[:-1], runs, size) for size in sizes]
        for block, change in zip(self._blocks, changes, strict=True):
            parts[block.stacked[2]] = change.unflatten(-1, (runs, -1))
        return torch.cat(parts, dim=-1).flatten(-2)
