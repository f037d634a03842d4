"""Decodes ids by a table of each token's bytes, which is several times faster than asking a tokenizer."""

import functools

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rl_rollout.stops import vocabulary_size

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
# What a tokenizer that tidies its text would change.
_UNTIDY = " a , b . c ? do n't  it 's \n"


class Decoder:
    """`tokenizer.decode` of the ids that are `wanted`, whose last place stands for all ids beyond it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, wanted: NDArray[np.bool_]) -> None:
        self._tokenizer, self._wanted = tokenizer, wanted

    def __call__(self, ids: NDArray[np.int64]) -> str:
        if self._table is None:
            return _by_tokenizer(self._tokenizer, ids[self._wanted.take(ids, mode="clip")])
        return _by_table(self._table, ids)

    @functools.cached_property
    def _table(self) -> NDArray[np.object_] | None:
        if (table := _table_of(self._tokenizer)) is None:
            return None
        table = table.copy()
        table[~self._wanted] = b""
        return table


@functools.lru_cache(maxsize=8)
def _table_of(tokenizer: PreTrainedTokenizerBase) -> NDArray[np.object_] | None:
    """That of a byte-level tokenizer, with one more place, if it gives the same text for the whole vocabulary."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.decoder).__name__ != "ByteLevel":
        return None
    numbers = range(vocabulary_size(tokenizer))
    table = np.array([*(_bytes_of(backend.id_to_token(number) or "") for number in numbers), b""], dtype=object)
    untidy = [number for number in backend.encode(_UNTIDY, add_special_tokens=False).ids if number in numbers]
    trials = np.arange(len(numbers)), np.array(untidy, dtype=np.int64)
    return table if all(_by_table(table, ids) == _by_tokenizer(tokenizer, ids) for ids in trials) else None


def _by_table(table: NDArray[np.object_], ids: NDArray[np.int64]) -> str:
    return b"".join(table.take(ids, mode="clip").tolist()).decode(errors="replace")


def _by_tokenizer(tokenizer: PreTrainedTokenizerBase, ids: NDArray[np.int64]) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=False))


def _bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # An added token may be plain text.
        return token.encode()
