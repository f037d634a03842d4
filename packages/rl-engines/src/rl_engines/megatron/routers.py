"""The router of DeepSeek-V3 and GLM-4.5, and having any of Megatron's routers follow a pass's routes or record them.

A pipeline has several passes in flight, and computes a layer again long after its pass began. So the routes travel
with the pass, as the layers' `context_mask`, which a decoder without cross-attention hands on and never reads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

Choose = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From each token's scores and a number of experts to the best experts' scores, and which those are."""


class SigmoidRouter(TopKRouter):  # type: ignore[misc]
    """Chooses experts within the best groups, by scores with a fixed bias, and weighs them by the scores without it.

    Megatron's own differs from transformers: it ranks a group by another number of its experts, always normalises
    the weights, rounds its matrix to bfloat16, and moves the bias at each step.
    """

    e_score_correction_bias: Tensor

    def __init__(self, normalised: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._normalised = normalised
        self.weight.data = self.weight.data.float()
        self.register_buffer("e_score_correction_bias", torch.zeros(self.num_experts))

    def gating(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight)

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Each token's weight for each expert, and whether it goes there."""
        logits = logits.view(-1, self.num_experts)
        scores = logits.detach().sigmoid() + self.e_score_correction_bias
        if self.router_replay:
            _best, chosen = self.router_replay.get_replay_topk(scores, self.topk, None, None, self._choose)
        else:
            _best, chosen = self._choose(scores, self.topk)
        # In logarithms, since all of the replayed experts may have become very unlikely.
        logs = F.logsigmoid(logits.gather(1, chosen))
        weights = self.config.moe_router_topk_scaling_factor * (logs.softmax(-1) if self._normalised else logs.exp())
        taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, weights), taken

    def _choose(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        groups, kept = self.config.moe_router_num_groups, self.config.moe_router_group_topk
        if kept < groups:
            grouped = scores.unflatten(1, (groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(kept).indices
            dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            scores = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        return scores.topk(count)


class _Choice:
    """Takes the place of Megatron's `RouterReplay`. The router still turns the scores into weights."""

    def __init__(self, index: int, replays: bool) -> None:
        self._index, self._replays = index, replays

    def enter(self, layer: Any, _: object, keywords: dict[str, Any]) -> None:
        self._routes: Tensor = keywords["context_mask"][:, self._index]

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: None, group_topk: None, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        if self._replays:
            return scores.gather(1, forced := self._routes.long()), forced
        best, chosen = choose(scores, topk)
        self._routes.copy_(chosen.sort().values)
        return best, chosen


@contextlib.contextmanager
def steering(stages: list[Any], routed_layers: list[int], replays: bool) -> Iterator[None]:
    """Routes have an entry for each of `routed_layers`, and none for a dense layer."""
    with contextlib.ExitStack() as stack:
        for layer in (layer for stage in stages for layer in stage.decoder.layers if layer.is_moe_layer):
            layer.mlp.router.router_replay = choice = _Choice(routed_layers.index(layer.layer_number - 1), replays)
            stack.callback(setattr, layer.mlp.router, "router_replay", None)
            stack.enter_context(layer.register_forward_pre_hook(choice.enter, with_kwargs=True))
        yield
