"""The runner for a GPU: Triton kernels and compiled layers, in one CUDA graph for each bucket of row counts."""

import functools
import itertools
import logging
import warnings
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_controller.models import CausalLM
from rl_rollout.local.decoders.layers import CompiledLayers
from rl_rollout.local.decoders.runner import PagedAttention, Runner
from rl_rollout.local.kernels import attention, draw
from rl_rollout.local.kernels.attention import Work
from rl_rollout.local.kernels.work import Spread
from rl_rollout.local.layout import Burst, Layout
from rl_rollout.local.seats import Integers

log = logging.getLogger(__name__)

_BURST_STEPS = 8
_TABLE_ENTRIES = 2**22
_PROGRAMS_PER_PROCESSOR = 4


def bucket_of(rows: int) -> int:
    """The row count that is computed for so many: a multiple of 8, and from 32 up at most a quarter more."""
    step = max(2 ** (rows - 1).bit_length() // 8, 8)
    return -(-rows // step) * step


class Step:
    """A decoding step for one bucket. All that it reads and writes stays at its address, and it reads nothing back.

    A counter on the device says which of a burst's steps it is. Spare rows see nothing and write to the scratch page.
    """

    def __init__(self, runner: "GraphRunner", rows: int) -> None:
        # No cycle, so that a graph is freed when it is dropped and never by a collection during another's capture.
        self._runner: GraphRunner = weakref.proxy(runner)
        self._spreads = runner.spread(rows, rows, runner.run_tokens), runner.spread(rows, rows, 1)
        with runner.model.device.place:
            self.ids, self.counter = torch.zeros(rows, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
            # Positions, slots, and how much is seen of the prompt's pages and of the row's own.
            self.schedule = torch.zeros(_BURST_STEPS, 4, rows, dtype=torch.int32)
            self.runs = torch.zeros(sum(spread.programs for spread in self._spreads), 3, dtype=torch.int32)
            self.shares = torch.zeros(2, dtype=torch.int32)
            self.settings = torch.zeros(rows, 4, dtype=torch.float64)
            self.draws = torch.zeros(_BURST_STEPS, rows, dtype=torch.float64)
            self.tokens = torch.zeros(_BURST_STEPS, rows, dtype=torch.int64)
            self.logprobs = torch.zeros(_BURST_STEPS, rows, dtype=torch.float32)

    def load(self, burst: Burst, ids: Tensor) -> None:
        layout, (steps, rows), upload = burst.layout, burst.draws.shape, self._runner.upload
        schedule, draws = np.zeros(self.schedule.shape, np.int32), np.zeros(self.draws.shape)
        settings = np.zeros(self.settings.shape)
        schedule[:steps, :, :rows] = np.stack([layout.positions, layout.slots, layout.prompt.seen, layout.own.seen], 1)
        draws[:steps, :rows], settings[:rows] = burst.draws, burst.settings
        runs, shares, tables = _work_arrays(layout, *self._spreads)
        self._runner.tables[: len(tables)] = upload(tables)
        self.schedule.copy_(upload(schedule))
        self.runs.copy_(upload(runs))
        self.shares.copy_(upload(shares))
        self.settings.copy_(upload(settings))
        self.draws.copy_(upload(draws))
        self.ids[:rows] = ids
        self.counter.zero_()

    def run(self) -> None:
        runner = self._runner
        positions, slots, *seen = self.schedule.index_select(0, self.counter)[0]
        attend = _attention(slots, seen, self.runs, self.shares, runner.tables, self._spreads)
        with runner.layers.active():
            inputs = {"position_ids": positions[None].long()}
            output = runner.model.run(self.ids[None], lambda hidden: hidden, runner.in_layers(attend), **inputs)
        tokens, logprobs = draw.draw(output.logits[0], self.settings, self.draws.index_select(0, self.counter)[0])
        self.ids.copy_(tokens)
        self.tokens.index_copy_(0, self.counter, tokens[None])
        self.logprobs.index_copy_(0, self.counter, logprobs[None])
        self.counter.add_(1)


class GraphRunner(Runner):
    """Graphs outlive `release`, since an update changes the weights in place. They end only if a weight moves."""

    burst_steps = _BURST_STEPS
    bursts_ahead = 1

    def __init__(self, model: CausalLM, max_rows: int, compiles: bool) -> None:
        super().__init__(model, max_rows)
        self.layers = CompiledLayers(model, compiles)
        self.captures = model.device.kind == "cuda"
        self._has_captured = False
        self.tables = torch.zeros(_TABLE_ENTRIES, dtype=torch.int32, device=model.device.place)
        self.steps: dict[int, tuple[Step, Callable[[], None]]] = {}
        self._weights: list[int] = []
        group = max(heads // key_heads for heads, key_heads in self.cache.query_heads)
        key_size = max(layer.keys.shape[-1] for layer in self.cache.layers)
        self.run_tokens = attention.run_tokens(group, key_size, model.dtype.itemsize)
        processors = torch.cuda.get_device_properties(model.device.place).multi_processor_count if self.captures else 4
        self._busy_programs = processors * _PROGRAMS_PER_PROCESSOR // self.cache.layers[0].keys.shape[1]

    def prepare(self, rows: int, new_tokens: int) -> None:
        module = self.model.module
        weights = [x.data_ptr() for x in itertools.chain(module.parameters(), module.buffers())]
        if weights != self._weights:
            self._weights = weights
            self.forget_graphs()

    def forget_graphs(self) -> None:
        if self.steps and self.model.device.kind == "cuda":
            torch.cuda.synchronize()
        self.steps.clear()
        if self.captures:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def stop_capturing(self, reason: str) -> None:
        log.warning("Decoding without CUDA graphs, which is slower: %s.", reason.strip().partition("\n")[0].rstrip("."))
        self.captures = False
        self.forget_graphs()

    def spread(self, tokens: int, runs: int, run_tokens: int) -> Spread:
        return Spread.of(tokens, runs, run_tokens, self._busy_programs)

    def _reading(self, layout: Layout) -> PagedAttention:
        spread = self.spread(layout.slots.shape[1], len(layout.own.counts), self.run_tokens)
        runs, shares, tables = map(self.upload, _work_arrays(layout, spread, spread))
        slots, *seen = self.upload(np.concatenate([layout.slots, layout.prompt.seen, layout.own.seen], dtype=np.int32))
        return _attention(slots, seen, runs, shares, tables, (spread, spread))

    def _decode(self, burst: Burst, ids: Tensor) -> tuple[Tensor, Tensor]:
        steps, rows = burst.draws.shape
        if (entries := burst.layout.prompt.tables.size + burst.layout.own.tables.size) > len(self.tables):
            self.forget_graphs()
            self.tables = self.tables.new_zeros(2 * entries)
        if (bucket := bucket_of(rows)) not in self.steps:
            step = Step(self, bucket)
            run = self._captured(step) if self.captures else step.run
            self.steps[bucket] = step, run
        step, run = self.steps[bucket]
        step.load(burst, ids)
        for _ in range(steps):
            run()
        return step.tokens[:steps, :rows], step.logprobs[:steps, :rows]

    def _captured(self, step: Step) -> Callable[[], None]:
        """All of a new step's rows are spare, so it may run for practice, as capturing needs."""
        graph, own, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), self._stream
        stream.wait_stream(own)
        with torch.cuda.stream(stream):
            step.run()
        try:
            # Only in the trial at load: the check holds for the whole process, in which other threads work later.
            if not self._has_captured:
                with torch.cuda.stream(stream):
                    _refuse_reads(step.run)
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                step.run()
        except Exception as error:  # The step has just run without a graph, and can go on so.
            torch.cuda.set_stream(own)
            self.stop_capturing(f"{type(error).__name__}: {error}")
            return step.run
        finally:
            own.wait_stream(stream)
        self._has_captured = True
        return graph.replay


def _refuse_reads(run: Callable[[], None]) -> None:
    """Raises if the host reads from the device, as some mixtures of experts do. In a capture that would spoil more."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _work_arrays(layout: Layout, prompt: Spread, own: Spread) -> tuple[Integers, Integers, Integers]:
    """The runs, shares and tables of both launches, each with the prompt's first."""
    prompt_runs, prompt_shares = prompt.runs(layout.prompt, 0)
    own_runs, own_shares = own.runs(layout.own, layout.prompt.tables.size)
    tables = np.concatenate([layout.prompt.tables.ravel(), layout.own.tables.ravel()], dtype=np.int32)
    return np.concatenate([prompt_runs, own_runs]), np.array([prompt_shares, own_shares], np.int32), tables


def _attention(
    slots: Tensor, seen: list[Tensor], runs: Tensor, shares: Tensor, tables: Tensor, spreads: tuple[Spread, Spread]
) -> PagedAttention:
    parts = zip(runs.split([spread.programs for spread in spreads]), seen, shares, spreads, strict=True)
    prompt, own = (
        Work(own_runs, tables, own_seen, own_shares, spread.most_shares, spread.run_tokens)
        for own_runs, own_seen, own_shares, spread in parts
    )
    return functools.partial(attention.attend, slots=slots, prompt=prompt, own=own)
