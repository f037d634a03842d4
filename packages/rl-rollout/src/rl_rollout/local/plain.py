"""The decoder for models that the fast path declines. It uses the model's own attention and cache."""

import logging
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from rl_controller.models import CausalLM
from rl_controller.models.causal_lm import agree
from rl_rollout.local.decoder import Row

log = logging.getLogger(__name__)

Mode = Literal["padded", "unpadded", "uncached"]
"""With the cache and prompts padded on the left; with the cache and equally long prompts; or with no cache."""


class PlainDecoder:
    """Each prompt is prefilled once and finished rows leave, but new rows enter only when all have left.

    A row's history must be part of its prompt.
    """

    keeps = False

    def __init__(self, model: CausalLM, max_tokens: int, max_rows: int, mode: Mode) -> None:
        self.rows: list[Row] = []
        self._model, self._max_tokens, self._max_rows, self._mode = model, max_tokens, max_rows, mode
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in model.arguments), "past_key_values"
        )
        self._cache: Any = None
        self._padded_to: int | None = None

    def admit(self, waiting: Iterable[Row]) -> int:
        if self.rows:
            return 0
        width = new_tokens = 0
        for row in waiting:
            uneven = self._mode == "unpadded" and len(row.prompt) != width
            width, new_tokens = max(width, len(row.prompt)), max(new_tokens, row.max_new_tokens)
            # A row that has ended may be the one that made the padding, which the context must hold all the same.
            too_long = width + new_tokens > (self._model.info.context_length or width + new_tokens)
            full = len(self.rows) == self._max_rows or (len(self.rows) + 1) * (width + new_tokens) > self._max_tokens
            if self.rows and (uneven or too_long or full):
                break
            self.rows.append(row)
        return len(self.rows)

    def step(self) -> Tensor:
        if self._mode == "uncached":
            return self._from_scratch()
        if self._cache is not None:
            return self._extend([row.ids[-1:] for row in self.rows], [(row.prompt, len(row.ids)) for row in self.rows])
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(row.prompt for row in self.rows))}
        width = max(map(len, places))
        self._padded_to = width if min(map(len, places)) < width else None
        logits = self._extend([[0] * (width - len(p)) + list(p) for p in places], [(p, 0) for p in places])
        copies = self._model.tensor([places[row.prompt] for row in self.rows])
        self._reorder(copies)
        return logits[copies]

    def drop(self, finished: set[Row]) -> None:
        staying = [index for index, row in enumerate(self.rows) if row not in finished]
        self.rows = [self.rows[index] for index in staying]
        if not staying:
            self._cache = None
        elif finished and self._cache is not None:
            self._reorder(self._model.tensor(staying))

    def _reorder(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)

    def _extend(self, ids: list[list[int]], progress: list[tuple[tuple[int, ...], int]]) -> Tensor:
        """Feeds `ids` to rows that then hold a prompt and a count of new tokens, as `progress` says."""
        model = self._model
        inputs = {"use_cache": True, self._cache_name: self._cache}
        if self._padded_to is not None:
            padding = model.tensor([self._padded_to - len(prompt) for prompt, _ in progress])
            positions = torch.arange(self._padded_to + progress[0][1], device=padding.device) - padding[:, None]
            inputs["attention_mask"] = (positions >= 0).long()
            if "position_ids" in model.arguments:
                inputs["position_ids"] = positions[:, -len(ids[0]) :].clamp(min=0)
        output = model.run(model.tensor(ids), lambda hidden: hidden[:, -1:], **inputs)
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits

    def _from_scratch(self) -> Tensor:
        texts = [[*row.prompt, *row.ids] for row in self.rows]
        width = max(map(len, texts))
        ids = self._model.tensor([text + [0] * (width - len(text)) for text in texts])
        last = (range(len(texts)), [len(text) - 1 for text in texts])
        logits: Tensor = self._model.run(ids, lambda hidden: hidden[last][:, None]).logits[:, 0]
        return logits


@torch.no_grad()
def fastest_correct_mode(model: CausalLM) -> Mode:
    """Tries the model's cache against its full forward pass. Models differ in how they treat padding."""

    def trial(mode: Mode, lengths: list[int]) -> Tensor:
        decoder = PlainDecoder(model, max_tokens=1000, max_rows=8, mode=mode)
        tokens = model.probe_ids(16)
        decoder.admit([Row(tuple(tokens[start : start + length]), 4) for start, length in enumerate(lengths)])
        logits = []
        for step in range(3):
            logits.append(decoder.step())
            for row in decoder.rows:
                row.ids.append(tokens[-1 - step])
            decoder.drop({decoder.rows[0]} if step == 1 else set())
        return torch.cat(logits)

    candidates: list[tuple[Mode, list[int]]] = [("padded", [5, 3, 7]), ("unpadded", [5, 5, 5])]
    for mode, lengths in candidates:
        expected = trial("uncached", lengths)
        try:
            if agree(trial(mode, lengths), expected, model.dtype):
                return mode
        except Exception:  # A failure of any kind only rules this mode out.
            log.debug("Decoding in mode %s failed.", mode, exc_info=True)
    log.warning("%s is sampled without a cache, which is slow.", type(model.module).__name__)
    return "uncached"
