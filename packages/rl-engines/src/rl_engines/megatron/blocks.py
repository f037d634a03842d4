"""Relates Megatron's parameters on this rank to blocks of the tensors that transformers has."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_engines.checkpoint import Piece
from rl_engines.megatron.families import Rule, rule_for

EMBEDDING = "model.embed_tokens.weight"
# What the optimizer keeps for a block.
MASTER, GRADIENT, MOMENTS = "master", "gradient", ("exp_avg", "exp_avg_sq")

Fill = Callable[[Piece], object]
"""Writes a block's values into its piece."""


@dataclass(frozen=True)
class Block:
    """The part of one transformers tensor that this rank computes with. The vocabulary's may end in padding."""

    name: str
    whole_shape: tuple[int, ...]
    parameters: list[Tensor]
    """One, or with Transformer Engine one for each of the rank's experts."""
    axis: int
    group: dist.ProcessGroup | None
    """The ranks whose blocks make up the tensor, along `axis`."""
    repeats: bool = False
    """Whether this is the last stage's copy of a tied embedding."""
    stacked: tuple[int, tuple[int, ...], int] = (1, (), 0)
    """The parameter's rows are so many runs, each with parts of these sizes, of which the block has this one."""

    @property
    def shape(self) -> list[int]:
        size = self.group.size() if self.group else 1
        return [-(-length // size) if axis == self.axis else length for axis, length in enumerate(self.whole_shape)]

    @property
    def experts(self) -> range | None:
        """Those of this rank, if the tensor is a stack of them."""
        if self.group is None or len(self.whole_shape) != 3:
            return None
        return range(self.shape[0] * self.group.rank(), self.shape[0] * (self.group.rank() + 1))

    def view(self, values: Tensor) -> Tensor:
        """The block's share of something that is shaped like one of its parameters."""
        runs, sizes, index = self.stacked
        return values.unflatten(0, (runs, -1)).split(sizes, dim=1)[index] if len(sizes) > 1 else values

    def read(self, values: Callable[[Tensor], Tensor]) -> Tensor:
        """A new tensor, from each parameter's `values`."""
        return torch.cat([self.view(values(parameter)) for parameter in self.parameters]).reshape(self.shape)

    def piece(self, block: Tensor) -> Piece:
        """Its place in the whole tensor, without padding."""
        size = block.shape[self.axis]
        start = size * (self.group.rank() if self.group else 0)
        real = block.narrow(self.axis, 0, min(size, self.whole_shape[self.axis] - start))
        return Piece(real, tuple(start * (axis == self.axis) for axis in range(block.ndim)), self.whole_shape)

    def parts(self, fill: Fill) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, with the values for its `view` that `fill` writes into this block."""
        fill(self.piece(block := torch.zeros(self.shape)))
        return zip(self.parameters, block.view(len(self.parameters), -1), strict=True)

    @torch.no_grad()
    def write(self, fill: Fill) -> None:
        """Sets the parameters."""
        for parameter, part in self.parts(fill):
            (view := self.view(parameter)).copy_(part.view(view.shape))

    def gather(self, block: Tensor) -> Tensor:
        """Collective: the whole tensor."""
        if self.group is None or self.group.size() == 1:
            return block
        parts = block.new_empty(self.group.size(), *block.shape)
        dist.all_gather_single(parts.view(-1), block.flatten(), self.group)
        # Along the first axis this copies nothing, which matters for a layer's experts.
        whole = parts.movedim(0, self.axis).flatten(self.axis, self.axis + 1)
        return whole.narrow(self.axis, 0, self.whole_shape[self.axis]).contiguous()


def cut_from(whole: Tensor) -> Fill:
    return lambda piece: piece.tensor.copy_(piece.cut_from(whole))


def copied_from(block: Tensor) -> Fill:
    return lambda piece: piece.tensor.copy_(block)


def blocks_of(stages: list[Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Block]:
    """`shapes` are those of the transformers model, in which a tied weight comes once."""
    rules: dict[Rule, list[Tensor]] = defaultdict(list)
    for stage in stages:
        for name, parameter in stage.named_parameters():
            rules[_rule(stage, name)].append(parameter)

    groups, blocks = stages[0].pg_collection, {}
    for rule, parameters in rules.items():
        repeats = rule.names == ("lm_head.weight",) and rule.names[0] not in shapes
        names = (EMBEDDING,) if repeats else rule.names
        group = None if rule.split is None else groups.ep if rule.split == "experts" else groups.tp
        stacks_heads = len(names) > 1 and "self_attn" in names[0]
        runs = stages[0].config.num_query_groups // groups.tp.size() if stacks_heads else 1
        sizes = tuple(shapes[name][0] // (runs * groups.tp.size()) for name in names)
        for index, name in enumerate(names):
            axis = int(rule.split == "columns")
            blocks[name] = Block(name, shapes[name], parameters, axis, group, repeats, (runs, sizes, index))
    return blocks


def buffers_of(stages: list[Any]) -> dict[str, Tensor]:
    """The routers' correction biases on this rank, by the names that transformers has for them."""
    named = ((stage, name, buffer) for stage in stages for name, buffer in stage.named_buffers())
    return {_rule(stage, name).names[0]: x for stage, name, x in named if name.endswith("e_score_correction_bias")}


def _rule(stage: Any, name: str) -> Rule:
    return rule_for(name, stage.decoder.layers[0].layer_number - 1)
