"""Compiled functions serve every layer and length with one graph, and give way with one line."""

import logging
import os

import pytest
import torch

from rl_controller.models.fast_path import compiling
from rl_controller.models.fast_path.compiling import Compiled, varying


@pytest.fixture(autouse=True)
def traced(monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")


def step(layer, x):
    return layer(x).relu()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_one_graph_serves_all_layers_and_lengths(caplog, tmp_path):
    caplog.set_level(logging.INFO, "rl_controller")
    compiled = Compiled(step, "the layer")
    for length in (4, 2, 9, 300):
        layer, x = torch.nn.Linear(4, 4), torch.randn(length, 4)
        torch.testing.assert_close(compiled(layer, varying(x)), step(layer, x))
    assert (compiled.active, compiled.graphs) == (True, 1)
    assert caplog.text.count("Compiling the layer") == 1
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "rl-stack" / "compiled")


def test_a_cache_folder_that_the_user_chose_stays(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    Compiled(step, "the layer")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "mine")


def test_a_missing_compiler_gives_way_with_one_line(monkeypatch, caplog):
    def missing(graph, inputs):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(compiling, "BACKEND", missing)
    compiled, layer, x = Compiled(step, "the layer"), torch.nn.Linear(4, 4), torch.randn(3, 4)
    assert all(torch.equal(compiled(layer, x), step(layer, x)) for _ in range(2))
    assert not compiled.check(lambda: True)
    assert warnings(caplog) == [
        "Running the layer without compiling, which is slower: RuntimeError: Failed to find C compiler."
    ]


def test_other_results_give_way_with_one_line(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, inputs: lambda *x: [y + 1 for y in graph(*x)])
    compiled, layer, x = Compiled(step, "the layer"), torch.nn.Linear(4, 4), torch.randn(3, 4)
    assert not compiled.check(lambda: torch.equal(compiled(layer, x), step(layer, x)))
    assert torch.equal(compiled(layer, x), step(layer, x))
    assert len(warnings(caplog)) == 1
