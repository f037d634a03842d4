"""From the ids that a model sampled to its text, its thinking and its reply."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_config.support.thinking import MARKERS, open_marker, split_thinking
from rl_rollout.stops import vocabulary_size
from rl_rollout.template import ChatTemplate, any_of
from rl_rollout.token_bytes import Decoder

Ids = Sequence[int] | NDArray[np.int64]

ANALYSIS, MESSAGE_END = "<|channel|>analysis<|message|>", "<|end|>"
"""Around the thinking of gpt-oss."""
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
# Enough for any marker and the white space after it, also if each byte is a token.
_TAIL_TOKENS = 48


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn."""

    text: str
    """Without tool calls, and without special tokens other than the markers of thinking."""
    thinking: str
    reply: str
    calls: list[dict[str, Any]] = field(default_factory=list)
    broken: str | None = None
    """The whole turn as it was written, if it has a call that can't be read."""

    @property
    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.broken or self.text}
        return message | {"tool_calls": self.calls} if self.calls else message


class Reader:
    def __init__(self, template: ChatTemplate) -> None:
        self._tokenizer, self._stop_text = template.tokenizer, template.stop_text
        self._own = _own_markers(template)
        self.markers = MARKERS | self._own
        """What opens the thinking, and what ends it."""
        spelt = [*self.markers, *self.markers.values()]
        kept = {token for token in template.special if any(token in marker for marker in spelt)}
        if "<|channel|>" in kept:
            kept |= {MESSAGE_END, "<|start|>"} & template.special.keys()
        self.has_special_markers = bool(kept)
        self.unshown = any_of(template.special.keys() - kept)
        # The last place stands for the ids of a padded vocabulary, which the tokenizer lacks.
        known = np.arange((size := vocabulary_size(self._tokenizer)) + 1) < size
        shown = known.copy()
        shown[[number for token, number in template.special.items() if token not in kept and number < size]] = False
        self._all_text, self._shown_text = Decoder(self._tokenizer, known), Decoder(self._tokenizer, shown)

    def decode(self, ids: Ids, special: bool = False) -> str:
        """The markers of thinking are kept, also where they are special tokens."""
        return (self._all_text if special else self._shown_text)(np.asarray(ids, dtype=np.int64))

    def written(
        self,
        context: Ids,
        ids: NDArray[np.int64],
        stop_ids: Collection[int],
        prefill: str | None,
        special: bool = False,
    ) -> str:
        """The text of a turn without its end, from where the `context` began it: an open marker, then the `prefill`."""
        if len(ids) and int(ids[-1]) in stop_ids:
            ids = ids[:-1]
        tail = np.asarray(context[-_TAIL_TOKENS - len((prefill or "").encode(errors="replace")) :], dtype=np.int64)
        before = self.decode(tail, special=True)
        if prefill:
            # Some tokenizers drop the space with which a text begins, and some templates that with which one ends.
            text = self.decode(np.concatenate([tail, ids]), special).removeprefix(self.decode(tail, special))
            prefill = next(
                (candidate for candidate in (prefill, prefill.rstrip(), prefill.strip()) if before.endswith(candidate)),
                prefill,
            )
            before, text = before.removesuffix(prefill), prefill + text
        else:
            text = self.decode(ids, special)
        marker = open_marker(before) or next(
            (candidate for candidate in self._own if before.rstrip().endswith(candidate)), ""
        )
        if self._stop_text:
            text = text.partition(self._stop_text)[0]
        return before[before.rindex(marker) :] + text if marker else text

    def turn(self, text: str) -> Turn:
        return Turn(text, *self.split(text))

    def split(self, text: str) -> tuple[str, str]:
        """The thinking and the reply."""
        for opener, closer in self._own.items():
            text = text.replace(closer, "</think>").replace(opener, "<think>")
        return split_thinking(text)


def _own_markers(template: ChatTemplate) -> dict[str, str]:
    """The markers of thinking that no known family has: pairs of added tokens, and those of a response template."""
    closers = [token for token in template.added if "/" in token and _THINKING.search(token)]
    pairs = {opener: closer for closer in closers if (opener := closer.replace("/", "", 1)) in template.added}
    fields = (getattr(template.tokenizer, "response_template", None) or {}).get("fields", {})
    for name, spec in fields.items():
        if _THINKING.search(name) and isinstance(spec.get("open"), str) and isinstance(spec.get("close"), str):
            pairs[spec["open"].strip()] = spec["close"].strip()
    return {opener: closer for opener, closer in pairs.items() if opener and closer and opener not in MARKERS}
