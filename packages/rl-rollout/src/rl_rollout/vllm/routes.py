"""From vLLM's routed experts to our routes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_config import ConfigError
from rl_controller import Routes
from rl_controller.models import ModelInfo
from rl_rollout.base import Request


def expert_layers(info: ModelInfo) -> list[int]:
    """The numbers of the layers that have a router. vLLM also gives a line of zeros for each dense one."""
    if not info.routers:
        raise ConfigError(
            "algorithm.routing_replay is not available for this model: it has no experts, or no router module that "
            "chooses them."
        )
    return [next(int(part) for part in name.split(".") if part.isdecimal()) for name in info.routers]


def routes_of(request: Request, drawn: int, routed: NDArray[Any] | None, layers: list[int]) -> Routes | None:
    """For a sample that keeps `drawn` ids. vLLM may have gone on past a stop string."""
    if not request.params.routes or not drawn:
        return None
    wanted = len(request.prompt_ids) + len(request.history) + drawn - 1 - request.routes_from
    if routed is None or len(routed) < wanted:
        raise RuntimeError(f"vLLM returned the routes of {0 if routed is None else len(routed)} of {wanted} tokens.")
    routes = routed[:wanted].take(layers, axis=1)
    return routes if routes.dtype == np.uint8 else routes.astype(np.int16)
