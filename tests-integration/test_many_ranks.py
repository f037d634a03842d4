"""What the driver does for a step grows no faster than the step. benchmarks/thousand.py times the same simulation."""

import gc
import socket
import threading
from pathlib import Path

import numpy as np

import tiny
from line_counts import counting_lines


def test_eight_times_the_ranks_and_samples_cost_no_more_for_each(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from simulated import Responses, run_workers
    from thousand import PROMPTS_PER_RANK, SAMPLES, simulate

    responses = Responses(np.random.default_rng(0).integers(3, len(tiny.TOKENS), 1000), seconds_per_token=0.002)

    def cost(ranks):
        """The lines, calls and bytes for each sample, and the searches for cycles in all."""
        rows = [{"prompt": f"row {number:03d}", "answer": "1"} for number in range(ranks * PROMPTS_PER_RANK)]
        ours, theirs = socket.socketpair()
        (workers := threading.Thread(target=run_workers, args=(theirs, ranks, responses), daemon=True)).start()
        (folder := tmp_path / str(ranks)).mkdir()
        marks = []

        def after_step(executor, line):
            searches = sum(generation["collections"] for generation in gc.get_stats())
            marks.append(np.array([lines(), executor.calls.total(), executor.bytes_sent, searches]))

        with counting_lines() as lines:
            simulate(folder, tiny.model_path(), rows, ranks, ours, steps=2, new_tokens=32, after_step=after_step)
        workers.join()
        *counts, searches = marks[-1] - marks[-2]
        return *(count / (len(rows) * SAMPLES) for count in counts), searches

    thresholds = gc.get_threshold()
    (few_lines, _, few_bytes, _), (lines, calls, sent, searches) = cost(4), cost(32)
    print(f"For each sample: {few_lines:.0f} and {lines:.0f} lines, {calls:.2f} calls, {sent:.0f} bytes")
    assert lines <= min(1.05 * few_lines, 1900)
    assert calls * PROMPTS_PER_RANK * SAMPLES <= 16
    assert sent <= 1.05 * few_bytes
    assert 1 <= searches <= 2
    assert (gc.get_threshold(), gc.get_freeze_count()) == (thresholds, 0)
