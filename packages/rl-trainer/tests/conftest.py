import json
from pathlib import Path

import pytest

from rl_config import load_config

REWARD = """
def vowels(completion):
    share = sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)
    return {"score": share + len(completion) / 1000, "some": share > 0}
"""


@pytest.fixture
def project(tmp_path):
    """A folder with a config for a tiny model, six prompts and a reward."""
    import tiny

    prompts = ["a", "one two", "what is 1+1?", "say it", "b c d e f g", "hello"]
    rows = [json.dumps({"prompt": prompt, "answer": str(index)}) + "\n" for index, prompt in enumerate(prompts)]
    (tmp_path / "train.jsonl").write_text("".join(rows))
    (tmp_path / "val.jsonl").write_text("".join(rows[:3]))
    (tmp_path / "reward.py").write_text(REWARD)
    config = {
        "model": {"path": tiny.model_path(), "dtype": "float32"},
        "data": {"train": "train.jsonl", "val": "val.jsonl"},
        "reward": {"functions": "reward.py:vowels", "workers": 1},
        "rollout": {"samples_per_prompt": 4, "max_new_tokens": 10},
        "actor": {"optimizer": {"lr": 1e-3}},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 2, "prompts_per_step": 2, "output_dir": "run"},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture
def run(project):
    """Trains into the folder `name` and returns the metrics, without the timings."""
    from rl_trainer import train

    def run(*overrides, name="run", **arguments):
        own = ["reward.functions=[]"] if "rewards" in arguments else []
        config = load_config(project / "config.yaml", [f"trainer.output_dir={project / name}", *own, *overrides])
        history = train(config, **arguments)
        return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in history]

    return run


@pytest.fixture
def snapshot():
    """Every file under a folder, with its bytes."""
    return lambda folder: {
        str(file.relative_to(folder)): file.read_bytes()
        for file in Path(folder).rglob("*")
        if file.is_file() and file.name != ".lock"
    }
