"""Each of import-linter's contracts can fail. With wildcards, a slip could make one allow everything."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# An importer, and what it may not import.
FORBIDDEN = [
    ("rl_engines.stray", "rl_rollout"),
    ("rl_config.stray", "torch"),
    ("rl_reward.stray", "rl_reward.models"),
    ("rl_trainer.commands.stray", "rl_rollout.local.sampler"),
    ("rl_rollout.stray", "rl_controller.models.info"),
    ("rl_controller.models.stray", "rl_controller.worker"),
    ("rl_trainer.data.stray", "rl_trainer.runtime.launch"),
]


def test_forbidden_imports_break_every_contract(tmp_path):
    for package in ROOT.glob("packages/*/src/rl_*"):
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for importer, imported in FORBIDDEN:
        (tmp_path / f"{importer.replace('.', '/')}.py").write_text(f"import {imported}\n")
    settings = Path(shutil.copy(ROOT / "pyproject.toml", tmp_path))

    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    contracts = tomllib.loads(settings.read_text())["tool"]["importlinter"]["contracts"]
    assert re.findall("^(.*) BROKEN", report, re.MULTILINE) == [contract["name"] for contract in contracts]
    assert [pair for pair in FORBIDDEN if " -> ".join(pair) not in report] == []
