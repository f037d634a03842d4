"""Which tokens end a sample, as tables over the vocabulary, so that all rows are checked at once."""

import functools

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rl_rollout.base import SamplingParams
from rl_rollout.local.rows import Row
from rl_rollout.stops import stop_length, vocabulary_size

GOES_ON, MAY_STOP, STOPS = 0, 1, 2


class Endings:
    """`marks[number, token]` says what a token does to a row. One that `MAY_STOP` might complete a stop string."""

    def __init__(self, vocabulary: int, stop_ids: frozenset[int], tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.marks = np.empty((0, vocabulary), np.int8)
        self._stop_ids, self._tokenizer = stop_ids, tokenizer
        self._numbers: dict[tuple[tuple[int, ...], tuple[str, ...]], int] = {}

    def number_of(self, params: SamplingParams) -> int:
        """The line of `marks` for rows with these settings."""
        key = (params.stop_ids, params.stop)
        if key not in self._numbers:
            marks = np.full(self.marks.shape[1], GOES_ON, np.int8)
            for string in params.stop:
                tokens = _tokens_with(self._tokenizer, string[-1])
                marks[tokens[tokens < len(marks)]] = MAY_STOP
            marks[[token for token in (*self._stop_ids, *params.stop_ids) if 0 <= token < len(marks)]] = STOPS
            self._numbers[key] = len(self.marks)
            self.marks = np.concatenate([self.marks, marks[None]])
        return self._numbers[key]

    def stop_length(self, row: Row, ids: NDArray[np.int64], start: int) -> int | None:
        """How many of its `ids` the row keeps, if one from `start` on completes a stop string."""
        assert self._tokenizer is not None
        earlier = len(row.resumed)
        sample = np.concatenate([np.array(row.resumed, np.int64), ids])
        length = stop_length(self._tokenizer, sample, row.params.stop, earlier + start)
        return None if length is None else length - earlier


@functools.lru_cache(maxsize=64)
def _tokens_with(tokenizer: PreTrainedTokenizerBase, character: str) -> NDArray[np.intp]:
    """The tokens that might add this character to a text."""
    texts = _token_texts(tokenizer)
    if character == " ":
        # Decoded alone, a token may lose the space before it.
        return np.arange(len(texts))
    if character.isascii():
        return np.flatnonzero([character in text for text in texts])
    # The token may hold only the last of the character's bytes.
    return np.flatnonzero([character in text or "\ufffd" in text for text in texts])


@functools.lru_cache(maxsize=2)
def _token_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    singles = [[token] for token in range(vocabulary_size(tokenizer))]
    return tokenizer.batch_decode(singles, skip_special_tokens=False, clean_up_tokenization_spaces=False)
