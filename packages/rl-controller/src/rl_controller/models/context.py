"""The longest sequence that a model's positions allow."""

from collections.abc import Mapping
from typing import Any


def context_length(positions: int, rope: Mapping[str, Any] | None) -> int | None:
    """From a configuration's `max_position_embeddings` (0 if it has none) and `rope_parameters`."""
    rope = rope or {}
    # Some families have a set of parameters for each kind of layer.
    for settings in [rope, *(value for value in rope.values() if isinstance(value, Mapping))]:
        original = settings.get("original_max_position_embeddings") or positions
        if settings.get("rope_type") == "longrope":
            # Past this length it changes the frequencies of a whole batch, so a result would depend on its neighbours.
            return original or None
        if settings.get("rope_type") == "yarn":
            # Some configurations count the factor in `max_position_embeddings`, and others don't.
            positions = max(positions, int(original * (settings.get("factor") or 1)))
    return positions or None
