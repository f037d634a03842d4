"""Stop strings, which mean the same in every sampler."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rl_rollout.base import Request

_PART_OF_A_CHARACTER = "\ufffd"
_CHARACTER_BYTES = 4


def stop_length(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int] | NDArray[np.int64], stop: Sequence[str], start: int = 0
) -> int | None:
    """How many of `ids` to keep, so that they end with the token that completes the first stop string. None: no stop.

    The strings of special tokens count too. `ids[:start]` are known to complete none, and only their end is decoded.
    """
    if not stop:
        return None
    array = np.asarray(ids, dtype=np.int64)
    # A padded vocabulary has ids that the tokenizer lacks.
    positions = np.flatnonzero(array < vocabulary_size(tokenizer))
    known, checked = array[positions], int(np.searchsorted(positions, start))
    # A token has one byte or more.
    first = max(0, checked - max(len(string.encode()) for string in stop) - _CHARACTER_BYTES)

    def decode(begin: int, end: int) -> str:
        return str(tokenizer.decode(known[begin:end], skip_special_tokens=False, clean_up_tokenization_spaces=False))

    # Where a window parts a character, tokenizers with byte fallback spoil the whole run of byte tokens next to it.
    def whole_text(end: int) -> str:
        text = decode(first, end)
        if not text.startswith(_PART_OF_A_CHARACTER) and not text.endswith(_PART_OF_A_CHARACTER):
            return text
        begins = range(first, min(first + _CHARACTER_BYTES, end)) if text[0] == _PART_OF_A_CHARACTER else [first]
        ends = range(end, max(end - _CHARACTER_BYTES, first), -1) if text[-1] == _PART_OF_A_CHARACTER else [end]
        return _PART_OF_A_CHARACTER.join(decode(begin, last) for begin in begins for last in ends)

    def has_stop(end: int) -> bool:
        text = whole_text(end)
        return any(string in text for string in stop)

    if checked == len(known) or not has_stop(len(known)):
        return None
    end = bisect.bisect_left(range(len(known)), True, lo=checked + 1, key=has_stop)
    return int(positions[end - 1]) + 1


def kept_length(
    tokenizer: PreTrainedTokenizerBase, request: Request, ids: Sequence[int] | NDArray[np.int64], checked: int = 0
) -> int | None:
    """`stop_length` for the ids that a request has given. A stop string may begin in those from before an abort."""
    earlier = np.asarray(request.history[len(request.history) - request.resumed :], dtype=np.int64)
    whole = np.concatenate([earlier, np.asarray(ids, dtype=np.int64)])
    length = stop_length(tokenizer, whole, request.params.stop, len(earlier) + checked)
    return None if length is None else length - len(earlier)


@functools.lru_cache(maxsize=8)
def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    """`len(tokenizer)`, which copies the whole vocabulary each time."""
    return len(tokenizer)
