"""The decoder for models that the fast path declines. It uses the model's own attention and cache."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rl_controller import Routes
from rl_controller.models import CausalLM, agree
from rl_rollout.local.choose import choose
from rl_rollout.local.routes import RouteRecorder
from rl_rollout.local.rows import Ids, Row, Waiting
from rl_rollout.local.seats import Sample, Seats, grown

log = logging.getLogger(__name__)

Mode = Literal["padded", "unpadded", "uncached"]
"""With the cache and prompts padded on the left; with the cache and equally long prompts; or with no cache."""


class PlainDecoder:
    """Each prompt is prefilled once and finished rows leave, but new rows enter only when all have left.

    A row's history must be part of its prompt.
    """

    keeps = False

    def __init__(
        self,
        model: CausalLM,
        seats: Seats,
        max_tokens: int,
        max_rows: int,
        mode: Mode,
        recorder: RouteRecorder | None = None,
    ) -> None:
        self.seats, self._recorder = seats, recorder
        self._model, self._max_tokens, self._max_rows, self._mode = model, max_tokens, max_rows, mode
        self._texts: _Texts | None = None
        # The seat of each text, and the token that it has yet to read.
        self._order, self._newest = np.zeros(0, np.int64), torch.zeros(0)
        # By seat, the routes of all that its text has read. They end at `_width`, as if padded on the left.
        self._routes: Routes = np.zeros(0, np.uint8)
        self._width = 0

    def advance(self, waiting: Waiting) -> tuple[int, list[Sample]]:
        seats = self.seats
        if self._texts is not None and seats:
            staying = np.flatnonzero(seats.serials[self._order])
            self._order, kept = self._order[staying], self._model.tensor(staying)
            logits = self._texts.extend(kept, self._newest[kept])
            self._keep_routes(self._texts, self._width)
        else:
            rows = self._fitting(waiting)
            for row in rows:
                waiting.remove(row)
            self._order = np.array([seats.take(row) for row in rows])
            self._texts = _Texts(self._model, self._mode, self._recorder)
            logits = self._texts.start([row.prompt for row in rows])
            self._keep_routes(self._texts, 0)
        order = self._order
        self._newest, logprobs = choose(logits, seats.settings[order], seats.draws(order, seats.counts[order]))
        drawn = self._newest[None].cpu().numpy(), logprobs[None].cpu().numpy()
        over = seats.record(seats.ticket(order, np.ones_like(order)), *drawn)
        return 1, [self._leave(seat, stopped) for seat, stopped in over.items()]

    def drop(self, seat: int) -> Sample:
        return self._leave(seat, False)

    def _keep_routes(self, texts: "_Texts", start: int) -> None:
        if texts.routes is None:
            return
        routes = texts.routes.cpu().numpy()
        if not start:
            self._routes = routes[:0, :0]
        self._width = start + routes.shape[1]
        self._routes = grown(self._routes, int(self._order.max()) + 1, self._width)
        self._routes[self._order, start : self._width] = routes

    def _leave(self, seat: int, stopped: bool) -> Sample:
        row, routes = self.seats.rows[seat], None
        if row.routes_from is not None:
            wanted = len(row.prompt) + self.seats.counts[seat] - 1 - row.routes_from
            routes = self._routes[seat, self._width - wanted : self._width].copy()
        return self.seats.leave(seat, stopped, routes)

    def _fitting(self, waiting: Waiting) -> list[Row]:
        rows: list[Row] = []
        width = new_tokens = 0
        for row in waiting:
            uneven = self._mode == "unpadded" and len(row.prompt) != width
            width, new_tokens = max(width, len(row.prompt)), max(new_tokens, row.limit)
            # A row that has ended may be the one that made the padding, which the context must hold all the same.
            too_long = width + new_tokens > (self._model.info.context_length or width + new_tokens)
            full = len(rows) == self._max_rows or (len(rows) + 1) * (width + new_tokens) > self._max_tokens
            if rows and (uneven or too_long or full):
                break
            rows.append(row)
        return rows


class _Texts:
    """Texts that all grow by a token at each step. Both methods give the logits of the next.

    Attributes:
        routes: With a recorder, [texts, tokens, layers, chosen] for the tokens that were just added, padding first.
    """

    def __init__(self, model: CausalLM, mode: Mode, recorder: RouteRecorder | None = None) -> None:
        self._model, self._mode, self._recorder = model, mode, recorder
        self.routes: Tensor | None = None
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in model.arguments), "past_key_values"
        )
        self._cache: Any = None

    def start(self, prompts: Sequence[Ids]) -> Tensor:
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, places))
        self._uneven = min(map(len, places)) < width
        self._ids = self._model.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in places])
        self._padding = self._model.tensor([width - len(prompt) for prompt in places])
        logits = self._read(width)
        copies = self._model.tensor([places[prompt] for prompt in prompts])
        self._select(copies)
        if self.routes is not None:
            self.routes = self.routes[copies]
        return logits[copies]

    def extend(self, staying: Tensor, tokens: Tensor) -> Tensor:
        if len(staying) < len(self._ids):
            self._select(staying)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        return self._read(1)

    def _select(self, rows: Tensor) -> None:
        self._ids, self._padding = self._ids[rows], self._padding[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def _read(self, new: int) -> Tensor:
        if self._recorder is None:
            return self._logits(new)
        with self._recorder.noting() as choices:
            logits = self._logits(new)
        routes = self._recorder.routes(choices).unflatten(0, (len(self._ids), -1))
        if self._mode == "uncached":
            texts, places = (torch.arange(size, device=routes.device) for size in self._ids.shape)
            routes = routes[texts[:, None], (places[-new:] - self._padding[:, None]) % len(places)]
        self.routes = routes
        return logits

    def _logits(self, new: int) -> Tensor:
        model, width = self._model, self._ids.shape[1]
        places = torch.arange(width, device=self._ids.device)
        if self._mode == "uncached":
            # With the padding at the end, no token sees it.
            ids = self._ids.gather(1, (places + self._padding[:, None]) % width)
            last = torch.arange(len(ids), device=ids.device), width - 1 - self._padding
            anew: Tensor = model.run(ids, lambda hidden: hidden[last][:, None]).logits[:, 0]
            return anew
        inputs = {"use_cache": True, self._cache_name: self._cache}
        if self._uneven:
            positions = places - self._padding[:, None]
            inputs["attention_mask"] = (positions >= 0).long()
            if "position_ids" in model.arguments:
                inputs["position_ids"] = positions[:, -new:].clamp(min=0)
        output = model.run(self._ids[:, -new:].contiguous(), lambda hidden: hidden[:, -1:], **inputs)
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits


@torch.no_grad()
def fastest_correct_mode(model: CausalLM) -> Mode:
    """Tries the model's cache against its full forward pass. Models differ in how they treat padding."""

    def trial(mode: Mode, lengths: list[int]) -> Tensor:
        texts, tokens = _Texts(model, mode), model.probe_ids(16)
        logits = [texts.start([tuple(tokens[start : start + length]) for start, length in enumerate(lengths)])]
        for token, staying in zip(tokens[-2:], ([0, 1, 2], [1, 2]), strict=True):
            logits.append(texts.extend(model.tensor(staying), model.tensor([token] * len(staying))))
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
