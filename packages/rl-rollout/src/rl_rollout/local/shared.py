"""The fast decoder: a prompt is prefilled once, and all its samples read one copy of its keys and values."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn

from rl_controller.media import WORTH_SHARING, common_length, media_of, position_ids, shift_of
from rl_controller.models import CausalLM
from rl_controller.models.attention import causal_attention
from rl_controller.models.products import scores_of
from rl_rollout.local.cache import Extent, Shelf, Store, length_mask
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
        while len(self._first_logits) < len(self._prompts):
            self._prefill()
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

    def _next_prefills(self) -> list[tuple[int, int, int]]:
        """For one pass: each prompt's slot, the slot of one that starts alike, and how many tokens to take from it."""
        prefills, tokens = list[tuple[int, int, int]](), 0
        order = sorted(range(len(self._prompts)), key=self._prompts.__getitem__)
        for place, slot in enumerate(order):
            if (prompt := self._prompts[slot]) in self._first_logits or tokens >= self._model.device.busy_tokens:
                continue
            after = [other for other in order[place + 1 :] if self._prompts[other] in self._first_logits]
            common, donor = 0, slot
            for other in [*order[:place][-1:], *after[:1]]:
                if not media_of(prompt) and not media_of(self._prompts[other]):
                    common, donor = max((common, donor), (common_length(prompt[:-1], self._prompts[other]), other))
            prefills.append((slot, donor, taken := common if common >= WORTH_SHARING else 0))
            tokens += len(prompt) - taken
        return prefills

    def _prefill(self) -> None:
        model, prefills = self._model, self._next_prefills()
        prompts = [self._prompts[slot] for slot, _, _ in prefills]
        new = [(prompt, range(taken, len(prompt))) for prompt, (_, _, taken) in zip(prompts, prefills, strict=True)]
        lengths = [len(own) for _, own in new]

        def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            stored, outputs = self._prompt_store.of(layer, key, value), []
            split = (x.split(lengths) for x in (query, key, value))
            for (slot, donor, taken), q, *own in zip(prefills, *split, strict=True):
                keys, values = (x[slot, :, : taken + len(q)].transpose(0, 1) for x in stored)
                for seen, whole, x in zip((keys, values), stored, own, strict=True):
                    seen[:taken], seen[taken:] = whole[donor, :, :taken].transpose(0, 1), x
                outputs.append(causal_attention(q, keys, values, scale))
            return torch.cat(outputs)

        ids = model.tensor([[prompt[at] for prompt, own in new for at in own]])
        starts = accumulate(lengths, initial=0)
        shown = [(start, media) for start, media in zip(starts, map(media_of, prompts), strict=False) if media]
        positions = position_ids([at + shift_of(prompt) for prompt, own in new for at in own], shown)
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
                    seen.append(torch.cat(parts, 1).transpose(0, 1))
                outputs.append(causal_attention(q, seen[0], seen[1], scale))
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

        # Widths change in steps, since a CPU compiles a product for each new shape.
        lengths, lines = model.tensor([row.length for row in rows]), len(grid)
        own = min(-(-max(row.length for row in rows) // 16) * 16, self._row_store.extent.tokens)
        shared = max(map(len, self._prompts[:lines]))
        prompt_lengths = model.tensor([len(row.prompt) for row in rows])
        mask = torch.cat([length_mask(lengths, own, model.dtype), length_mask(prompt_lengths, shared, model.dtype)], -1)
        newest = (torch.arange(count, device=model.device.place), slice(None), lengths - 1)
        own_line, own_column = model.tensor(cells).unbind(1)
        in_grid = model.tensor(grid)

        def to_grid(x: Tensor) -> Tensor:
            return x[in_grid].transpose(1, 2).reshape(lines * x.shape[1], -1, x.shape[-1])

        def from_grid(x: Tensor) -> Tensor:
            return x.view(lines, len(x) // lines, len(grid[0]), -1, x.shape[-1])[own_line, :, own_column]

        def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            stored, heads = self._row_store.of(layer, key, value), key.shape[:2]
            stored[0][newest], stored[1][newest] = key, value
            keys, values = (x[:count, :, :own].flatten(0, 1) for x in stored)
            prompt = [x[:lines, :, :shared].flatten(0, 1) for x in self._prompt_store.of(layer, key, value)]
            # The query heads that share a key head stand in for tokens, so that one product serves them all.
            query = query.reshape(*heads, -1, query.shape[-1])
            scores = scores_of(query.flatten(0, 1), keys, scale).view(*heads, -1, own)
            scores = torch.cat([scores, from_grid(scores_of(to_grid(query), prompt[0], scale))], -1).add_(mask)
            to_own, to_prompt = scores.softmax(-1).to(value.dtype).split_with_sizes([own, shared], -1)
            output = from_grid(torch.bmm(to_grid(to_prompt), prompt[1])).flatten(0, 1)
            return output.baddbmm_(to_own.flatten(0, 1), values).view(count, -1, value.shape[-1])

        ids = model.tensor([[row.ids[-1] for row in rows]])
        positions = model.tensor([[len(row.prompt) + shift_of(row.prompt) + row.length - 1 for row in rows]])
        logits: Tensor = model.run(ids, lambda hidden: hidden, attention, position_ids=positions).logits[0]
        return logits
