"""Run folders, checkpoints and saved batches of each format version. format_runs.py wrote them, with that source."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from format_runs import RUNS
from rl_trainer.run import checkpoints, folder
from rl_trainer.sampling import experience

FORMATS = Path(__file__).with_name("formats")
VERSIONS = sorted(path.name for path in FORMATS.iterdir() if path.name.isdecimal())
COMPARED = ("reward/mean", "val/reward", "response/length", "actor/grad_norm", "actor/kl_coef", "critic/loss")


@pytest.fixture(params=VERSIONS)
def project(request, tmp_path):
    """Its runs were made at another place, so each has moved, with its model, data and reward."""
    return shutil.copytree(FORMATS / request.param, tmp_path / "project")


def assert_same_weights(found, expected):
    torch.testing.assert_close(load_file(found), load_file(expected), atol=2e-4, rtol=0)


def assert_as_expected(project, name, history):
    for line, expected in zip(history, json.loads((project / f"expected/{name}.json").read_text()), strict=True):
        wanted = {key: expected[key] for key in COMPARED if key in expected}
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    if name != "sampled":
        assert_same_weights(project / name / "model/model.safetensors", project / f"expected/{name}.safetensors")


def test_each_current_version_is_held():
    assert {str(module.FORMAT_VERSION) for module in (folder, checkpoints, experience)} <= set(VERSIONS)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_result(run, project, name):
    assert_as_expected(project, name, run(*RUNS[name], "trainer.steps=4", name=name))


def test_saved_batches_train_to_the_same_result(run, project):
    history = run("trainer.mode=train_only", f"trainer.replay={project / 'sampled'}", name="replayed")
    assert_as_expected(project, "replayed", history)


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_a_checkpoint_exports_the_same_model_and_the_run_is_reported(rl, project, name):
    settings = project / name / "config.yaml"
    settings.write_text(settings.read_text().replace("/project", str(project)))
    assert rl("export", name, "--output", "out")[0] == 0
    assert_same_weights(project / "out/model.safetensors", project / name / "model/model.safetensors")
    status, table, _ = rl("report", name)
    assert (status, table.splitlines()[1].split()[:2]) == (0, [name, "2/2"])


@pytest.mark.parametrize("source", ["whole", "lora", "lora/checkpoints/step-000002"])
def test_a_chat_with_a_run_gives_its_validations_answer(rl, project, monkeypatch, source):
    run = project / source.partition("/")[0]
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("/project", str(project)))
    validated = json.loads((run / "validation/step-000002.jsonl").read_text().splitlines()[1])
    monkeypatch.setattr("sys.stdin", io.StringIO(validated["prompt"][-1]["content"]))
    assert rl("chat", source)[:2] == (0, validated["completion"] + "\n")
