"""A whole DPO run on Ray, against the same run inline."""

import pytest
import torch

import tiny
from projects import weights
from rl_trainer import train

pytestmark = pytest.mark.fsdp

# Left to balance the tokens, the ranks would part the first pair.
PAIRS = [
    {"prompt": "a", "chosen": "b c d e f g h i j k l m", "rejected": "n o p q r s t u v w x y"},
    {"prompt": "say it", "chosen": "it", "rejected": "no"},
]


def run(folder, **actor):
    config = {
        "model": {"path": tiny.model_path(), "dtype": "float32"},
        "algorithm": {"name": "dpo"},
        "actor": {"optimizer": {"lr": 1e-2, "eps": 1e-2}, **actor},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 3, "prompts_per_step": 2, "output_dir": str(folder)},
    }
    history = train(config, train_rows=PAIRS, val_rows=PAIRS[:1])
    # Before the first update, rounding decides which side is ranked higher.
    return [{k: v for k, v in line.items() if not k.startswith("time/") and "accuracy" not in k} for line in history]


def test_dpo_on_2_ranks_equals_dpo_inline(tmp_path):
    wanted = run(tmp_path / "inline")
    assert wanted[-1]["val/loss"] < 0.6
    assert run(tmp_path / "ranks", devices=2) == [pytest.approx(line, abs=1e-4) for line in wanted]
    torch.testing.assert_close(*(weights(tmp_path / name / "model") for name in ("ranks", "inline")), atol=1e-5, rtol=0)
