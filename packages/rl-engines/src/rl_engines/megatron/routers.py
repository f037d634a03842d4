"""Has Megatron's routers follow a pass's routes, or record them.

A pipeline has several passes in flight, and computes a layer again long after its pass began. So the routes travel
with the pass, as the layers' `context_mask`, which a decoder without cross-attention hands on and never reads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


class _Choice:
    """Takes the place of Megatron's `RouterReplay`. The router still turns the scores into weights."""

    def __init__(self, replays: bool) -> None:
        self._replays = replays

    def enter(self, layer: Any, _: object, keywords: dict[str, Any]) -> None:
        self._routes: Tensor = keywords["context_mask"][:, layer.layer_number - 1]

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: None, group_topk: None, choose: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        if self._replays:
            return scores.gather(1, forced := self._routes.long()), forced
        best, chosen = choose(scores, topk)
        self._routes.copy_(chosen.sort().values)
        return best, chosen


@contextlib.contextmanager
def steering(stages: list[Any], replays: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in (layer for stage in stages for layer in stage.decoder.layers):
            layer.mlp.router.router_replay = choice = _Choice(replays)
            stack.callback(setattr, layer.mlp.router, "router_replay", None)
            stack.enter_context(layer.register_forward_pre_hook(choice.enter, with_kwargs=True))
        yield
