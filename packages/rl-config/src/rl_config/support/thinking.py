"""Splits a reasoning model's text into its thinking and its reply. Samplers, graders and judges share it."""

import re
from typing import NamedTuple

MARKERS: dict[str, str] = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
"""What opens the thinking in each family of models, and what ends it."""

_MARKER = re.compile("|".join(map(re.escape, [*MARKERS, *MARKERS.values()])))
# gpt-oss ends one message and starts another between its thinking and its reply.
_NEXT_MESSAGE = re.compile(r"<\|end\|>(?:<\|start\|>assistant)?")


class Parts(NamedTuple):
    thinking: str
    reply: str


def split_thinking(text: str, *, opened: bool = False) -> Parts:
    """The thinking without its markers, and what follows its last end. Thinking that never ends has no reply.

    `opened` says that the prompt opened the thinking. An end without an opening shows that too.
    """
    thoughts, start, inside = [], 0, opened
    for marker in _MARKER.finditer(text):
        opens = marker[0] in MARKERS
        if inside or not opens:
            thoughts.append(text[start : marker.start()])
        start, inside = marker.end(), opens
    if inside:
        thoughts.append(text[start:])
    elif not start:
        return Parts("", text)
    thinking = "\n".join(filter(None, (_NEXT_MESSAGE.sub("", thought).strip() for thought in thoughts)))
    return Parts(thinking, "" if inside else text[start:].strip())


def open_marker(prompt: str) -> str:
    """The marker with which a rendered prompt ends, if it opens the thinking for the model; else nothing."""
    end = prompt.rstrip()
    return next(filter(end.endswith, MARKERS), "")


def has_marker(text: str) -> bool:
    return _MARKER.search(text) is not None
