"""The runner in torch's own operations, which gathers pages for its products. It runs on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_controller.models import CausalLM
from rl_controller.models.fast_path import Recurrence, Variant, causal_attention, scores_of, softmax_with_sinks
from rl_rollout.local.cache import LayerCache
from rl_rollout.local.choose import choose
from rl_rollout.local.decoders.prepacked import Operations, Prepacked
from rl_rollout.local.decoders.runner import PagedAttention, Runner
from rl_rollout.local.decoders.states import Stepping
from rl_rollout.local.layout import Burst, Layout, Readers, Segment
from rl_rollout.local.pages import PAGE, pages_for
from rl_rollout.local.routes import RouteRecorder
from rl_rollout.local.seats import Integers

# Rows attend in parts of at most so many padded tokens, which bounds the copy of one layer's pages.
_GATHERED_TOKENS = 2**17


class GatheringRunner(Runner):
    """The host looks after every step, so no step is computed for a row that has ended."""

    def __init__(self, model: CausalLM, max_rows: int, max_bytes: int, recorder: RouteRecorder | None = None) -> None:
        super().__init__(model, max_rows, recorder)
        self.operations, self._max_bytes = Operations(), max_bytes
        self.release()

    def prepare(self, rows: int, new_tokens: int) -> None:
        self._prepacked = Prepacked(self.model, self.operations, rows, new_tokens, self._max_bytes)

    def release(self) -> None:
        super().release()
        self._prepacked = Prepacked(self.model, self.operations, 0, 0, 0)

    def _read(self, segments: Sequence[Segment]) -> None:
        with self._prepacked.active():
            super()._read(segments)

    def _reading(self, layout: Layout) -> PagedAttention:
        counts, slots = layout.own.counts.tolist(), self._places(layout.slots[0])
        seen = []
        for run, last in enumerate(layout.own.counts.cumsum() - 1):
            parts = [_slots_of(part.tables[run])[: part.seen[0, last]] for part in (layout.prompt, layout.own)]
            seen.append(self._places(np.concatenate(parts)))

        def attend(
            cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant
        ) -> Tensor:
            cache.keys[slots], cache.values[slots] = key, value
            runs = zip(query.split(counts), seen, strict=True)
            return torch.cat(
                [causal_attention(own, cache.keys[at], cache.values[at], scale, variant) for own, at in runs]
            )

        return attend

    def _decoding(self, layout: Layout) -> PagedAttention:
        slots, rows = self._places(layout.slots[0]), layout.slots.shape[1]
        widest = PAGE * (layout.prompt.tables.shape[1] + layout.own.tables.shape[1])
        size = max(_GATHERED_TOKENS // widest, 1)
        parts = [_Rows(self, layout, slice(start, start + size)) for start in range(0, rows, size)]

        def attend(
            cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant
        ) -> Tensor:
            cache.keys[slots], cache.values[slots] = key, value
            return torch.cat([part.attend(cache, query[part.rows], scale, variant) for part in parts])

        return attend

    def _stepping(self, places: Tensor) -> Recurrence:
        return Stepping(self.cache, places)

    def _decode(self, burst: Burst, ids: Tensor) -> tuple[Tensor, Tensor]:
        attention = self.in_layers([self._decoding(part) for part in self.cache.in_pools(burst.layout)])
        recurrence = self._stepping(self.upload(self.cache.state_places(burst.states[0])))
        positions = self.upload(burst.layout.positions)
        with self._prepacked.active(), self._recording(burst.layout.slots):
            output = self.model.run(
                ids[None], lambda hidden: hidden, attention, position_ids=positions, recurrence=recurrence
            )
        tokens, logprobs = choose(output.logits[0], burst.settings, burst.draws[0])
        return tokens[None], logprobs[None]

    def _places(self, slots: Integers) -> tuple[Tensor, slice, Tensor]:
        """The index of these slots in a layer's keys, which gives [tokens, heads, size]."""
        return self.upload(slots // PAGE), slice(None), self.upload(slots % PAGE)


def _slots_of(table: Integers) -> Integers:
    return (table[:, None] * PAGE + np.arange(PAGE)).ravel()


def _within_span(readers: Readers, rows: slice, runs: Integers, firsts: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """The tables of these runs, cut to the pages that their rows see, and which of those tokens each row doesn't see.

    `firsts` has each run's first row, counted within `rows`.
    """
    seen, skipped = readers.seen[0, rows, None], readers.skipped[0, rows, None]
    first_pages = np.minimum.reduceat(skipped // PAGE, firsts)
    starts = PAGE * np.repeat(first_pages, np.diff(firsts, append=len(seen)), 0)
    pages = max(pages_for(int((seen - starts).max())), 1)
    columns = np.minimum(first_pages + np.arange(pages), readers.tables.shape[1] - 1)
    tokens = starts + np.arange(pages * PAGE)
    return readers.tables[runs[:, None], columns], (tokens < skipped) | (tokens >= seen)


class _Rows:
    """Some rows of a decoding step. For their prompts' part, queries sit in a grid with a line for each prompt."""

    def __init__(self, runner: Runner, layout: Layout, rows: slice) -> None:
        self.rows = rows
        runs = np.repeat(np.arange(len(layout.prompt.counts)), layout.prompt.counts)[rows]
        prompts, firsts, lines, counts = np.unique(runs, return_index=True, return_inverse=True, return_counts=True)
        self._cells = runner.upload(lines), slice(None), runner.upload(np.arange(len(runs)) - firsts[lines])
        # Spare cells repeat the last row of their line.
        self._grid = runner.upload(firsts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1))

        each = np.arange(len(runs))
        own_tables, own_hidden = _within_span(layout.own, rows, rows.start + each, each)
        prompt_tables, prompt_hidden = _within_span(layout.prompt, rows, prompts, firsts)
        self._widths, tables = [own_hidden.shape[1], prompt_hidden.shape[1]], (own_tables, prompt_tables)
        mask = np.where(np.concatenate([own_hidden, prompt_hidden], 1), np.float32(-np.inf), np.float32(0))
        self._mask = runner.upload(mask[:, None, None]).to(runner.model.dtype)

        # In a layer's keys as [pages * heads, ...], the pages of each row's heads, and then those of each prompt's.
        self._pages = {
            heads: runner.upload(
                np.concatenate([(x[:, None] * heads + np.arange(heads)[:, None]).ravel() for x in tables])
            )
            for _, heads, _, _ in runner.cache.head_shapes
        }

    def attend(self, cache: LayerCache, query: Tensor, scale: float, variant: Variant) -> Tensor:
        rows, heads = len(query), cache.keys.shape[1]
        keys, prompt_keys = self._gather(cache.keys, rows)
        values, prompt_values = self._gather(cache.values, rows)
        # The query heads that share a key head stand in for tokens, so that one product serves them all.
        query = query.reshape(rows, heads, -1, query.shape[-1])
        own = scores_of(query.flatten(0, 1), keys, scale, variant.cap).view(rows, heads, -1, self._widths[0])
        shared = self._from_grid(scores_of(self._to_grid(query), prompt_keys, scale, variant.cap))
        sinks = None if variant.sinks is None else variant.sinks.view(heads, -1)
        weights = softmax_with_sinks(torch.cat([own, shared], -1).add_(self._mask), sinks).to(values.dtype)
        to_own, to_prompt = weights.split_with_sizes(self._widths, -1)
        output = self._from_grid(torch.bmm(self._to_grid(to_prompt), prompt_values)).flatten(0, 1)
        return output.baddbmm_(to_own.flatten(0, 1), values).view(rows, -1, values.shape[-1])

    def _gather(self, stored: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """[rows * heads, tokens, size], and the same for the prompts."""
        _, heads, _, size = stored.shape
        tokens = stored.flatten(0, 1).index_select(0, self._pages[heads]).view(-1, size)
        own = rows * heads * self._widths[0]
        return tokens[:own].view(-1, self._widths[0], size), tokens[own:].view(-1, self._widths[1], size)

    def _to_grid(self, x: Tensor) -> Tensor:
        return x[self._grid].transpose(1, 2).reshape(len(self._grid) * x.shape[1], -1, x.shape[-1])

    def _from_grid(self, x: Tensor) -> Tensor:
        lines, columns = self._grid.shape
        return x.view(lines, len(x) // lines, columns, -1, x.shape[-1])[self._cells]
