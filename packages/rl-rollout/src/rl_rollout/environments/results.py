"""Turns what the user's code returns into text and numbers."""

import math
import numbers
from typing import Any

from rl_rollout.hosts.failure import Failure

CUT_MARK = " [cut]"
_MEDIA_BLOCKS = ("image", "image_url", "video", "audio", "input_audio")


def cut(text: str, characters: int | None) -> str:
    """The start of a text that is too long, with a mark."""
    if characters is None or len(text) <= characters + len(CUT_MARK):
        return text[:]  # Also makes a plain str of a subclass.
    return text[:characters] + CUT_MARK


def as_reward(value: Any, source: str) -> float | None:
    """NaN says that the episode can't be scored."""
    if value is not None and not is_number(value):
        is_nan = isinstance(value, numbers.Real) and value != value
        text = f"{source} gave the reward {value!r:.200}, which is not a finite number."
        raise Failure(text, fatal=True, outage=is_nan)
    return None if value is None else float(value)


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def as_text(content: Any) -> str:
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        if other := [part["type"] for part in content if part["type"] != "text"]:
            raise ValueError(f"Content of the type {other[0]} is not supported.")
        return "".join(part["text"] for part in content)
    if any(hasattr(part, "getexif") for part in (content if isinstance(content, list | tuple) else [content])):
        raise ValueError("Images from tools and environments are not supported.")
    return "" if content is None else str(content)


def observation_text(value: Any) -> str:
    """What a tool or an environment gave. Records that merely have a `type` are no blocks of content."""

    def is_block(part: dict[str, Any]) -> bool:
        return part.get("type") in _MEDIA_BLOCKS or (part.get("type") == "text" and isinstance(part.get("text"), str))

    records = isinstance(value, list) and any(isinstance(part, dict) and not is_block(part) for part in value)
    return str(value) if records else as_text(value)
