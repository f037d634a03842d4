"""Keeps the text of tools and environments from becoming control tokens, with which it could forge a turn."""

import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_rollout.template import any_of

# Unicode keeps this one for a program's own use. The text on its two sides is encoded apart.
_PART = "\ufdd0"


class Escaper:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, control_tokens: Iterable[str]) -> None:
        self._tokenizer, tokens = tokenizer, set(control_tokens)
        self._starts = re.compile(f"(?={any_of(tokens).pattern})(.)", re.DOTALL)
        # A token of one character can't be parted.
        self._replaced = str.maketrans({token: "?" for token in (*tokens, _PART) if len(token) == 1})
        self._line_end = self._plain("\n")

    def escaped(self, value: Any) -> Any:
        """A copy of a text or of messages, in which each control token is parted after its first character."""
        if isinstance(value, str):
            return self._starts.sub(rf"\1{_PART}", value.translate(self._replaced))
        if isinstance(value, dict):
            return {key: self.escaped(inner) for key, inner in value.items()}
        return [self.escaped(inner) for inner in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """The ids of a chat that was rendered from escaped messages."""
        # A call's JSON can spell half of a surrogate pair, and a tool can return it. No tokenizer takes that.
        first, *others = text.encode(errors="replace").decode().split(_PART)
        ids = self._plain(first)
        for piece in others:
            # Some tokenizers put a space before a text. A line end in front takes that away with it.
            both, size = self._plain(f"\n{piece}"), len(self._line_end)
            ids += both[size:] if both[:size] == self._line_end else self._plain(piece)
        return ids

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
