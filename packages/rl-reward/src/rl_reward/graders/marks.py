"""Finds the answers that a text marks as such, in time linear in the text's length."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\[{}\\]|[{}]")
# Markdown's headings start the same way, so only a number counts, and not that of `#### 1. Setup`.
_HASHES = re.compile(
    r"####[\s*:]*+(?i:(?:the )?(?:final )?answer(?: is)?[\s*:]*+)?"
    r"(?!\d\d?[.)] +\**[A-Z][^\n]*+\n\s*+\S)"
    r"(?=(?:[-\N{MINUS SIGN}]|\\?[$€£¥]){0,2}(?:\.?\d|\\[dt]?frac))(?P<text>[^\n#]*+)"
)
_TAG = re.compile(r"<answer>(?P<text>(?:[^<]++|<(?!/?answer>))*+)</answer>")
# A number at the very end of a cut-off text may have had more digits.
_ENDED = re.compile(r"\d[^\n]{0,20}?(?:[*]|\s\w{3})")

# Boxes with no more than this between them are parts of one answer, or a hedge.
_JOINT = re.compile(r"(?:[\s,;$]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}|\band\b|\bor\b|\b[a-z](?:_\d)? ?=)*+")


class Mark(NamedTuple):
    kind: Literal["box", "hashes", "tag"]
    start: int
    end: int
    text: str


def marks(text: str, *, cut: bool = False) -> list[Mark]:
    r"""Each `\boxed{}`, `####` and `<answer>` that holds something, in order, apart from those that hold another.

    `cut` says that the text was cut off, perhaps in the middle of its last mark.
    """
    found = list(_boxes(text))
    found += [Mark("tag", *match.span(), match["text"].strip()) for match in _TAG.finditer(text)]
    for match in _HASHES.finditer(text):
        if not cut or match.end() < len(text) or _ENDED.search(match["text"]):
            found.append(Mark("hashes", *match.span(), match["text"].strip()))
    found = sorted((mark for mark in found if mark.text), key=lambda mark: mark.start)
    return [mark for at, mark in enumerate(found, 1) if at == len(found) or found[at].start >= mark.end]


def last_answer(text: str, found: list[Mark]) -> list[Mark]:
    """The last of the marks that were `found` in a text, with the boxes that stand in a row with it."""
    first = len(found) - 1
    while first and found[first - 1].kind == found[first].kind == "box":
        if not _JOINT.fullmatch(text, found[first - 1].end, found[first].start):
            break
        first -= 1
    return found[first:]


def _boxes(text: str) -> Iterator[Mark]:
    opened: list[re.Match[str]] = []
    last_start = -1
    for brace in _BRACE.finditer(text):
        if brace[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and opening.start() > last_start:
                last_start = opening.start()
                yield Mark("box", last_start, brace.end(), text[opening.end() : brace.start()].strip())
        elif brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
