"""Fixtures for whole runs in this process, for a conftest to import."""

import functools
import sys
from pathlib import Path

import pytest

import projects


@pytest.fixture
def project(tmp_path):
    return projects.write_project(tmp_path)


@pytest.fixture
def run(project):
    return functools.partial(projects.run_project, project)


@pytest.fixture
def rl(project, monkeypatch, capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""
    from rl_trainer.commands import cli

    def run(*arguments):
        monkeypatch.chdir(project)
        monkeypatch.setattr(sys, "argv", ["rl", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def snapshot():
    """Every file under a folder, with its bytes."""
    return lambda folder: {
        str(file.relative_to(folder)): file.read_bytes()
        for file in Path(folder).rglob("*")
        if file.is_file() and file.name != ".lock"
    }


@pytest.fixture
def offline_loggers(tmp_path, monkeypatch):
    """W&B and MLflow keep their stores in the test's folder, and send nothing."""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    stores = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    stores |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (offline | stores).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("WANDB_DIR", raising=False)
    # W&B's description of the machine can ask a cloud's metadata service.
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
