"""Chooses the runner at load, on the device. Each fast path must give what the model's own forward pass gives."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from rl_controller import Routes
from rl_controller.models import CausalLM
from rl_controller.models.fast_path import CAUSAL, TreeRecurrence, Variant, causal_attention, worth_compiling
from rl_rollout.base import SamplingParams
from rl_rollout.local.choose import choose
from rl_rollout.local.decoders.gathered import GatheringRunner
from rl_rollout.local.decoders.paged import PagedDecoder
from rl_rollout.local.decoders.runner import Runner
from rl_rollout.local.endings import Endings
from rl_rollout.local.native.runner import NativeRunner
from rl_rollout.local.routes import RouteRecorder, noting
from rl_rollout.local.rows import Row, Waiting
from rl_rollout.local.seats import Sample, Seats

log = logging.getLogger(__name__)

# Smaller models spend their time in Python, and would not win back a compiler's.
_NATIVE_PARAMETERS = 20_000_000
_BYTES = 2**40
"""No limit: the trial's cache grows only as far as its three samples need."""
_MISMATCH = "their results differ from the model's own"


@torch.inference_mode()
def fastest_correct_runner(
    model: CausalLM, max_rows: int, max_bytes: int, recorder: RouteRecorder | None = None
) -> Runner:
    try:
        if runs_triton(model):
            return _checked_triton(model, max_rows, recorder)
        if model.device.kind == "cpu" and model.info.parameters >= _NATIVE_PARAMETERS:
            runner = NativeRunner(model, max_rows, max_bytes, recorder)
            if not _samples_agree(runner):
                raise ArithmeticError(_MISMATCH)
            return runner
    except Exception as error:  # Triton or a compiler may be missing, or refuse these sizes on this device.
        reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0].rstrip(".")
        log.warning("Decoding without our kernels, which is slower: %s.", reason)
    return GatheringRunner(model, max_rows, max_bytes, recorder)


def runs_triton(model: CausalLM) -> bool:
    return model.device.kind == "cuda"


def _checked_triton(model: CausalLM, max_rows: int, recorder: RouteRecorder | None) -> Runner:
    """Turns on the kernels, the compiled layer and the graphs in that order, so that each answers for itself."""
    from rl_rollout.local.decoders.graphed import GraphRunner

    runner = GraphRunner(model, max_rows, worth_compiling(model.info, model.device), recorder)
    layer, captures, compiles = runner.layers.function, runner.captures, runner.layers.function.active
    layer.active = runner.captures = False
    if not _draws_agree(model) or not _samples_agree(runner):
        raise ArithmeticError(_MISMATCH)
    layer.active = compiles
    layer.check(lambda: _samples_agree(runner))
    if captures:
        runner.captures = True
        runner.forget_graphs()
        if not _samples_agree(runner):
            runner.stop_capturing(_MISMATCH)
    return runner


def _draws_agree(model: CausalLM) -> bool:
    from rl_rollout.local.kernels.draw import draw

    settings = np.array([[0, 1, 0, 0], [0.7, 1, 0, 0], [1, 0.8, 0, 0], [1, 0.9, 20, 0], [1.5, 1, 0, 0.1]])
    draws = np.linspace(0.1, 0.9, len(settings))
    random = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(len(settings), model.info.vocab_size, generator=random)
    logits = logits.to(model.device.place, model.dtype)
    _, logprobs = draw(logits, model.tensor(settings, torch.float64), model.tensor(draws, torch.float64))
    # Among equal logits the two may take different tokens.
    return torch.allclose(logprobs, choose(logits, settings, draws)[1], atol=1e-3)


def _samples_agree(runner: Runner) -> bool:
    """Whether a few samples, of prompts and histories over more than one page, have the model's own log-probs.

    Windows and chunks are shrunk on both sides, so that these few tokens cross them. Any routes are compared too.
    """

    def attention(
        layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
    ) -> Tensor:
        return causal_attention(query, key, value, scale, variant._replace(span=variant.span.shrunken()))

    model, recorder, errors = runner.model, runner.recorder, []
    for row, ids, logprobs, _, routes in _some_samples(runner):
        text = model.tensor([[*row.prompt, *row.history, *ids[:-1].tolist()]])
        recurrence = TreeRecurrence(np.arange(text.shape[1]) - 1, model.device.place)
        with noting(recorder) as choices:
            output = model.run(text, lambda hidden: hidden, attention, recurrence=recurrence)
        if recorder and routes is not None and not _routes_agree(routes, recorder.routes(choices).cpu().numpy()):
            return False
        logits = output.logits[0, -len(ids) :].float()
        expected = logits.log_softmax(-1).gather(1, model.tensor(ids)[:, None])[:, 0]
        # Against the logits' spread, an error shows in a model with random weights as it does in a trained one.
        errors.append(((model.tensor(logprobs, torch.float32) - expected).abs() / logits.std(-1)).mean())
    return bool(torch.stack(errors).max() <= (1e-3 if model.dtype == torch.float32 else 0.1))


def _routes_agree(routes: Routes, expected: Routes) -> bool:
    """Rounding swaps a few experts. Routes from a wrong place or pass would have few in common."""
    return bool((routes[..., None] == expected[..., None, :]).any(-1).mean() >= 0.75)


def _some_samples(runner: Runner) -> list[Sample]:
    model, waiting, samples = runner.model, Waiting(), list[Sample]()
    tokens, room = tuple(model.probe_ids(40)), min((model.info.context_length or 80) // 4, 20)
    shapes = [(tokens[:room], (), 16), (tokens[:room], tokens[-room:], 5), (tokens[3:6], (), 9)]
    routes_from = 0 if runner.recorder else None
    for seed, (prompt, history, limit) in enumerate(shapes):
        waiting.add(Row(prompt, history, SamplingParams(), min(limit, room), seed, routes_from=routes_from))
    decoder = PagedDecoder(runner, Seats(Endings(model.info.vocab_size, frozenset(), None)), _BYTES)
    spans = runner.cache.spans
    try:
        runner.cache.spans = [span.shrunken() for span in spans]
        while len(samples) < len(shapes):
            samples += decoder.advance(waiting)[1]
    finally:
        runner.cache.spans = spans
        runner.release()
    return samples
