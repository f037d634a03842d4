"""The fast decoder: a prompt is prefilled once, and all its samples read one copy of its keys and values."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn

from rl_controller.media import media_of, position_ids, shift_of
from rl_controller.models import CausalLM
from rl_controller.models.attention import causal_attention, fused_attention
from rl_rollout.local.cache import Extent, Shelf, Store, attend, length_mask, suffix_mask
from rl_rollout.local.decoder import Row

Prompt = tuple[int, ...]


class SharedDecoder:
    """Rows come and go at every step. `max_tokens` bounds the two stores and the shelf, which gives way first."""

    def __init__(self, model: CausalLM, max_tokens: int, max_rows: int) -> None:
        self.rows: list[Row] = []
        self._model, self._max_tokens, self._max_rows = model, max_tokens, max_rows
        self._prompts: list[Prompt] = []
        self._first_logits: dict[Prompt, Tensor] = {}
        self._prompt_store, self._row_store = Store(), Store()
        self._shelf = Shelf()
        # For each new row with a history: how much of it the store already holds.
        self._known: dict[Row, int] = {}

    @property
    def keeps(self) -> bool:
        return bool(self._shelf.rows)

    def admit(self, waiting: Iterable[Row]) -> int:
        before = len(self.rows)
        prompts = dict.fromkeys(row.prompt for row in self.rows)
        shared = Extent(len(prompts), max(map(len, prompts), default=0))
        own = Extent(before, max((row.longest for row in self.rows), default=0))
        for row in waiting:
            more_shared = shared.union(Extent(len(prompts) + (row.prompt not in prompts), len(row.prompt)))
            more_own = own.union(Extent(own.slots + 1, row.longest))
            if self.rows and (more_own.slots > self._max_rows or more_shared.size + more_own.size > self._max_tokens):
                break
            self.rows.append(row)
            prompts[row.prompt] = None
            shared, own = more_shared, more_own

        # A prompt is let go only now, so that one whose samples enter in turns is still prefilled once.
        unused = {prompt for prompt in self._prompts if prompt not in prompts}
        for slot, prompt in enumerate(self._prompts):
            if prompt in unused and prompt in self._shelf.rows:
                self._shelf.put_prompt(prompt, self._prompt_store.copy(slot, len(prompt)), self._first_logits[prompt])
                self._trim()
        self._prompt_store.remove(self._prompts, unused, shared.tokens)
        for prompt in unused:
            del self._first_logits[prompt]
        present = len(self._prompts)
        self._prompts += [prompt for prompt in prompts if prompt not in self._first_logits]

        # Resizing copies a store, so each keeps the room that it has while the budget allows.
        free = self._max_tokens - self._shelf.tokens
        if shared.size + (roomy := own.union(self._row_store.extent)).size <= free:
            own = roomy
        if own.size + (roomy := shared.union(self._prompt_store.extent)).size <= free:
            shared = roomy
        self._shelf.trim(self._max_tokens - shared.size - own.size)
        self._prompt_store.resize(shared)
        self._row_store.resize(own)

        for slot, prompt in enumerate(self._prompts[present:], present):
            if kept := self._shelf.take_prompt(prompt):
                copies, self._first_logits[prompt] = kept
                self._prompt_store.restore(slot, copies)
        for slot, row in enumerate(self.rows[before:], before):
            if row.history:
                ids, copies = self._shelf.take_row(row.prompt, row.history)
                self._row_store.restore(slot, copies)
                self._known[row] = len(ids)
        return len(self.rows) - before

    def step(self) -> Tensor:
        new = [slot for slot, prompt in enumerate(self._prompts) if prompt not in self._first_logits]
        at_once = max(self._model.device.busy_tokens // self._prompt_store.extent.tokens, 1)
        for start in range(0, len(new), at_once):
            self._prefill(new[start : start + at_once])
        # Rows are admitted at the end, so those with tokens come first.
        running = [row for row in self.rows if row.ids]
        parts = [self._decode(running)] if running else []
        after_history: dict[Row, Tensor] = {}
        while self._known:
            after_history |= self._read_histories()
        parts += [after_history[r] if r.history else self._first_logits[r.prompt] for r in self.rows[len(running) :]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def drop(self, finished: set[Row]) -> None:
        for slot, row in enumerate(self.rows):
            if row.continues and row in finished:
                # The model has yet to read the last token.
                ids = (*row.history, *row.ids[:-1])
                self._shelf.put_row(row.prompt, ids, self._row_store.copy(slot, len(ids)))
                self._trim()
        self._row_store.remove(self.rows, finished, max(row.length for row in self.rows))

    def _trim(self) -> None:
        self._shelf.trim(self._max_tokens - self._prompt_store.extent.size - self._row_store.extent.size)

    def _prefill(self, slots: list[int]) -> None:
        model, prompts = self._model, [self._prompts[slot] for slot in slots]
        lengths = [len(prompt) for prompt in prompts]

        def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._prompt_store.of(layer, key, value)
            outputs = []
            for slot, q, k, v in zip(slots, *(x.split(lengths) for x in (query, key, value)), strict=True):
                keys[slot, :, : len(k)], values[slot, :, : len(v)] = k.transpose(0, 1), v.transpose(0, 1)
                outputs.append(causal_attention(q, k, v, scale))
            return torch.cat(outputs)

        ids = model.tensor([[token for prompt in prompts for token in prompt]])
        starts = accumulate(lengths, initial=0)
        shown = [(start, media) for start, media in zip(starts, map(media_of, prompts), strict=False) if media]
        positions = position_ids([at for p in prompts for at in range(shift_of(p), shift_of(p) + len(p))], shown)
        inputs = {"position_ids": model.tensor(positions), **({"shown": shown} if shown else {})}
        last = model.tensor(lengths).cumsum(0) - 1
        logits = model.run(ids, lambda hidden: hidden[:, last], attention, **inputs).logits[0]
        self._first_logits.update((prompt, row[None].clone()) for prompt, row in zip(prompts, logits, strict=True))

    def _read_histories(self) -> dict[Row, Tensor]:
        """One pass over what is new in the histories of some of the new rows. Returns their logits."""
        model, rows, starts, lengths = self._model, list[Row](), list[int](), list[int]()
        while self._known and sum(lengths) < model.device.busy_tokens:
            row, start = self._known.popitem()
            rows.append(row)
            starts.append(start)
            lengths.append(row.length - start)
        slots = [(self._prompts.index(row.prompt), self.rows.index(row)) for row in rows]

        def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            stores = [store.of(layer, key, value) for store in (self._prompt_store, self._row_store)]
            outputs = []
            split = (x.split(lengths) for x in (query, key, value))
            for row, start, (prompt_slot, slot), q, *new in zip(rows, starts, slots, *split, strict=True):
                seen = []
                for shared, own, x in zip(*stores, new, strict=True):
                    own[slot, :, start : row.length] = x.transpose(0, 1)
                    parts = shared[prompt_slot, :, : len(row.prompt)], own[slot, :, : row.length]
                    seen.append(torch.cat(parts, 1).transpose(0, 1)[None])
                mask = suffix_mask(len(row.prompt) + start, q)
                outputs.append(fused_attention(q[None], seen[0], seen[1], scale, mask)[0])
            return torch.cat(outputs)

        places = [(row, place) for row, start in zip(rows, starts, strict=True) for place in range(start, row.length)]
        ids = model.tensor([[row.history[place] for row, place in places]])
        positions = model.tensor([[len(row.prompt) + shift_of(row.prompt) + place for row, place in places]])
        last = model.tensor(lengths).cumsum(0) - 1
        logits = model.run(ids, lambda hidden: hidden[:, last], attention, position_ids=positions).logits[0]
        return dict(zip(rows, logits.split(1), strict=True))

    def _decode(self, rows: list[Row]) -> Tensor:
        model, count = self._model, len(rows)
        # For the prompts' part, queries sit in a grid with one line for each prompt. Spare cells repeat row 0.
        slot_of = {prompt: slot for slot, prompt in enumerate(self._prompts)}
        taken: Counter[int] = Counter()
        cells = []
        for row in rows:
            cells.append((slot := slot_of[row.prompt], taken[slot]))
            taken[slot] += 1
        grid = [[0] * max(taken.values()) for _ in range(max(taken) + 1)]
        for index, (slot, column) in enumerate(cells):
            grid[slot][column] = index

        own_lengths, prompt_lengths = [row.length for row in rows], [len(p) for p in self._prompts[: len(grid)]]
        own_mask, prompt_mask = (length_mask(x, model.dtype, model.device.place) for x in (own_lengths, prompt_lengths))
        own_part = (slice(count), slice(None), slice(max(own_lengths)))
        prompt_part = (slice(len(grid)), slice(None), slice(max(prompt_lengths)))
        newest = (torch.arange(count, device=model.device.place), slice(None), model.tensor(own_lengths) - 1)
        lines, columns = model.tensor(cells).unbind(1)
        to_grid, from_grid = model.tensor(grid), (lines, slice(None), columns)

        def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._row_store.of(layer, key, value)
            keys[newest], values[newest] = key, value
            # The query heads that share a key head stand in for tokens, so that one product serves them all.
            query = query.unflatten(1, (key.shape[1], -1))
            own, own_mass = attend(query, keys[own_part], values[own_part], own_mask, scale)

            keys, values = self._prompt_store.of(layer, key, value)
            together = query[to_grid].transpose(1, 2).flatten(2, 3)
            parts = attend(together, keys[prompt_part], values[prompt_part], prompt_mask, scale)
            shared, shared_mass = (x.unflatten(2, (len(grid[0]), -1))[from_grid] for x in parts)

            share = (shared_mass - own_mass).sigmoid_()[..., None]
            return torch.lerp(own.float(), shared.float(), share).to(query.dtype).flatten(1, 2)

        ids = model.tensor([[row.ids[-1] for row in rows]])
        positions = model.tensor([[len(row.prompt) + shift_of(row.prompt) + row.length - 1 for row in rows]])
        logits: Tensor = model.run(ids, lambda hidden: hidden, attention, position_ids=positions).logits[0]
        return logits
