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
    from rl_trainer import cli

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
