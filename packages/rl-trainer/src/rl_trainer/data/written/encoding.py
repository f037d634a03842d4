"""Turns rendered rows into token ids, as a sampler would have read and written them."""

import itertools
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from rl_controller.models import opened, opening_ids
from rl_rollout.chat import Escaper
from rl_trainer.data.written.turns import Pieces, Rendered

_CONTEXT = 64
"""The characters before a piece that are encoded with it. Some tokenizers treat the start of a text differently."""

Encoded = list[list[list[list[int]]]]
"""A row's ids, by response, sequence and piece."""


class Encoder:
    """No token reaches across the start or the end of a turn, since at that point the model has read whole tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, escaper: Escaper, first_text: str) -> None:
        self._tokenizer, self._escaper = tokenizer, escaper
        self.opening = opening_ids(tokenizer, first_text[:1000] or "a")

    def encode(self, rows: Sequence[Rendered]) -> list[Encoded]:
        """One call of the tokenizer serves nearly all of them, so that it uses every core."""
        wanted = (_in_context(pieces) for row in rows if not row.escaped for side in row.sides for pieces in side)
        pairs = list(itertools.chain.from_iterable(wanted))
        texts = list(dict.fromkeys(text for context, piece in pairs for text in (context, context + piece)))
        known = dict(zip(texts, self._ids(texts), strict=True))
        return [[[self._sequence(pieces, known) for pieces in side] for side in row.sides] for row in rows]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def _sequence(self, pieces: Pieces, known: dict[str, list[int]]) -> list[list[int]]:
        first, *others = (self._piece(context, piece, known) for context, piece in _in_context(pieces))
        return [opened(first, self.opening), *others]

    def _piece(self, context: str, piece: str, known: dict[str, list[int]]) -> list[int]:
        # Where the piece's first token would take in the end of its context, another context keeps them apart.
        for before in (context, "\n", self._tokenizer.eos_token or ""):
            start, both = (known[x] if x in known else self._escaper.encode(x) for x in (before, before + piece))
            if both[: len(start)] == start:
                return both[len(start) :]
        return self._escaper.encode(piece)


def _in_context(pieces: Pieces) -> list[tuple[str, str]]:
    """Each piece with the text just before it."""
    contexts = itertools.accumulate(pieces, lambda before, piece: (before + piece)[-_CONTEXT:], initial="")
    return list(zip(contexts, pieces, strict=False))
