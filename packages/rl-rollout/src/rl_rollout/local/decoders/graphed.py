"""The runner for a GPU: Triton kernels and compiled layers, in one CUDA graph for each bucket of row counts."""

import functools
import itertools
import logging
import warnings
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rl_controller.models import CausalLM
from rl_rollout.local.decoders.layers import CompiledLayers
from rl_rollout.local.decoders.runner import PagedAttention, Runner
from rl_rollout.local.kernels import attention, draw
from rl_rollout.local.kernels.attention import Work
from rl_rollout.local.kernels.recurrence import KernelStepping
from rl_rollout.local.kernels.work import Spread
from rl_rollout.local.layout import Burst, Layout
from rl_rollout.local.routes import RouteRecorder, noting
from rl_rollout.local.seats import Integers

log = logging.getLogger(__name__)

_BURST_STEPS = 8
_TABLE_ENTRIES = 2**22
_PROGRAMS_PER_PROCESSOR = 4
_TOKEN_ARRAYS = 5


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
        pools = len(runner.cache.spans)
        with runner.model.device.place:
            self.ids, self.counter = torch.zeros(rows, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
            # Positions, the places of the states, and each pool's `_token_arrays`.
            self.schedule = torch.zeros(_BURST_STEPS, 2 + _TOKEN_ARRAYS * pools, rows, dtype=torch.int32)
            self.runs = torch.zeros(pools, sum(spread.programs for spread in self._spreads), 3, dtype=torch.int32)
            self.shares = torch.zeros(pools, 2, dtype=torch.int32)
            self.settings = torch.zeros(rows, 4, dtype=torch.float64)
            self.draws = torch.zeros(_BURST_STEPS, rows, dtype=torch.float64)
            self.tokens = torch.zeros(_BURST_STEPS, rows, dtype=torch.int64)
            self.logprobs = torch.zeros(_BURST_STEPS, rows, dtype=torch.float32)
            if recorder := runner.recorder:
                self.routes = torch.zeros(_BURST_STEPS, rows, *recorder.shape, dtype=recorder.dtype)

    def load(self, burst: Burst, ids: Tensor) -> None:
        (steps, rows), cache, upload = burst.draws.shape, self._runner.cache, self._runner.upload
        schedule, draws = np.zeros(self.schedule.shape, np.int32), np.zeros(self.draws.shape)
        settings, lines = np.zeros(self.settings.shape), [burst.layout.positions, cache.state_places(burst.states)]
        for pool, layout in enumerate(cache.in_pools(burst.layout)):
            lines += _token_arrays(layout)
            runs, shares, tables = _work_arrays(layout, *self._spreads)
            self._runner.tables[pool, : len(tables)] = upload(tables)
            self.runs[pool], self.shares[pool] = upload(runs), upload(shares)
        schedule[:steps, :, :rows] = np.stack(lines, 1)
        draws[:steps, :rows], settings[:rows] = burst.draws, burst.settings
        self.schedule.copy_(upload(schedule))
        self.settings.copy_(upload(settings))
        self.draws.copy_(upload(draws))
        self.ids[:rows] = ids
        self.counter.zero_()

    def run(self) -> None:
        runner = self._runner
        positions, places, *lines = self.schedule.index_select(0, self.counter)[0]
        pools = zip(itertools.batched(lines, _TOKEN_ARRAYS), self.runs, self.shares, runner.tables, strict=True)
        attend = runner.in_layers([_attention(*pool, self._spreads) for pool in pools])
        recorder = runner.recorder
        with runner.layers.active(), noting(recorder) as choices:
            inputs = {"position_ids": positions[None].long(), "recurrence": KernelStepping(runner.cache, places)}
            output = runner.model.run(self.ids[None], lambda hidden: hidden, attend, **inputs)
        tokens, logprobs = draw.draw(output.logits[0], self.settings, self.draws.index_select(0, self.counter)[0])
        self.ids.copy_(tokens)
        self.tokens.index_copy_(0, self.counter, tokens[None])
        self.logprobs.index_copy_(0, self.counter, logprobs[None])
        if recorder:
            self.routes.index_copy_(0, self.counter, recorder.routes(choices)[None])
        self.counter.add_(1)


class GraphRunner(Runner):
    """Graphs outlive `release`, since an update changes the weights in place. They end only if a weight moves."""

    burst_steps = _BURST_STEPS
    bursts_ahead = 1

    def __init__(self, model: CausalLM, max_rows: int, compiles: bool, recorder: RouteRecorder | None = None) -> None:
        super().__init__(model, max_rows, recorder)
        self.layers = CompiledLayers(model, compiles)
        self.captures = model.device.kind == "cuda"
        self._has_captured = False
        self.tables = torch.zeros(len(self.cache.spans), _TABLE_ENTRIES, dtype=torch.int32, device=model.device.place)
        self.steps: dict[int, tuple[Step, Callable[[], None]]] = {}
        self._weights: list[int] = []
        shapes = self.cache.head_shapes or {(1, 1, 1, 1)}  # A model may have no attention at all.
        group = max(heads // key_heads for heads, key_heads, _, _ in shapes)
        key_size = max(key_size for _, _, key_size, _ in shapes)
        self.run_tokens = attention.run_tokens(group, key_size, model.dtype.itemsize)
        processors = torch.cuda.get_device_properties(model.device.place).multi_processor_count if self.captures else 4
        self._busy_programs = processors * _PROGRAMS_PER_PROCESSOR // min(key_heads for _, key_heads, _, _ in shapes)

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
        arrays = self.upload(np.concatenate(_token_arrays(layout), dtype=np.int32))
        return _attention(arrays.unbind(), runs, shares, tables, (spread, spread))

    def _decode(self, burst: Burst, ids: Tensor) -> tuple[Tensor, Tensor]:
        steps, rows = burst.draws.shape
        if (entries := burst.layout.prompt.tables.size + burst.layout.own.tables.size) > self.tables.shape[1]:
            self.forget_graphs()
            self.tables = self.tables.new_zeros(len(self.tables), 2 * entries)
        if (bucket := bucket_of(rows)) not in self.steps:
            step = Step(self, bucket)
            run = self._captured(step) if self.captures else step.run
            self.steps[bucket] = step, run
        step, run = self.steps[bucket]
        step.load(burst, ids)
        for _ in range(steps):
            run()
        if self.recorder:
            self._note(burst.layout.slots, step.routes[:steps, :rows])
        return step.tokens[:steps, :rows], step.logprobs[:steps, :rows]

    def _captured(self, step: Step) -> Callable[[], None]:
        """All of a new step's rows are spare, so it may run for practice, as capturing needs."""
        graph, current, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), self._stream
        stream.wait_stream(current)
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
            torch.cuda.set_stream(current)
            self.stop_capturing(f"{type(error).__name__}: {error}")
            return step.run
        finally:
            current.wait_stream(stream)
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


def _token_arrays(layout: Layout) -> list[Integers]:
    return [layout.slots, layout.prompt.seen, layout.own.seen, layout.prompt.skipped, layout.own.skipped]


def _work_arrays(layout: Layout, prompt: Spread, own: Spread) -> tuple[Integers, Integers, Integers]:
    """The runs, shares and tables of both launches, each with the prompt's first."""
    prompt_runs, prompt_shares = prompt.runs(layout.prompt, 0)
    own_runs, own_shares = own.runs(layout.own, layout.prompt.tables.size)
    tables = np.concatenate([layout.prompt.tables.ravel(), layout.own.tables.ravel()], dtype=np.int32)
    return np.concatenate([prompt_runs, own_runs]), np.array([prompt_shares, own_shares], np.int32), tables


def _attention(
    token_arrays: Sequence[Tensor], runs: Tensor, shares: Tensor, tables: Tensor, spreads: tuple[Spread, Spread]
) -> PagedAttention:
    slots, seen, skipped = token_arrays[0], token_arrays[1:3], token_arrays[3:]
    runs_of = runs.split([spread.programs for spread in spreads])
    prompt, own = (
        Work(runs_of[part], tables, seen[part], skipped[part], shares[part], spread.most_shares, spread.run_tokens)
        for part, spread in enumerate(spreads)
    )
    return functools.partial(attention.attend, slots=slots, prompt=prompt, own=own)
