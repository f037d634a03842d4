"""The READMEs' examples run as they are written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def block(readme, language):
    return re.search(rf"```{language}\n(.*?)```", readme.read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("readme", sorted(ROOT.glob("packages/*/README.md")), ids=lambda readme: readme.parent.name)
def test_each_packages_example_runs(python, readme):
    assert python("-c", block(readme, "python"))


def test_your_own_task_trains(python, tmp_path):
    for name, language in {"train.jsonl": "json", "reward.py": "python", "config.yaml": "yaml"}.items():
        (tmp_path / name).write_text(block(ROOT / "README.md", language))
    assert "The trained model is in" in python("-m", "rl_trainer", "train", "config.yaml", "trainer.steps=1")
