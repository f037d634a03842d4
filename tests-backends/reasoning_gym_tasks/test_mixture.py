"""The example that mixes a reasoning-gym task with GSM8K, on a tiny model."""

from pathlib import Path

import tiny
from rl_config import load_config
from rl_trainer import train
from rl_trainer.commands.report.contents import describe_runs

EXAMPLE = Path(__file__).parents[2] / "examples" / "mixture" / "config.yaml"


def test_the_example_trains_on_its_sources_three_to_one_and_its_report_shows_each(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=2048)
    small = ["trainer.steps=2", "rollout={samples_per_prompt: 2, max_new_tokens: 4}", "reward.workers=1"]
    first, *steps = train(load_config(EXAMPLE, [f"model.path={model}", f"trainer.output_dir={tmp_path}/run", *small]))
    assert (first["val/sums/scored"], first["val/gsm8k/scored"]) == (32, 32)
    assert [(line["train/sums/prompts"], line["train/gsm8k/prompts"]) for line in steps] == [(3, 1)] * 2
    assert {"train/sums/data_source", "train/gsm8k/gsm8k"} <= steps[0].keys()
    assert not {"train/sums/gsm8k", "train/gsm8k/data_source"} & steps[0].keys()
    (shown,) = describe_runs([tmp_path / "run"])
    assert shown["sources"] == [{"name": "sums", "share": 0.75}, {"name": "gsm8k", "share": 0.25}]
    assert {f"{split}/{name}/reward" for split in ("train", "val") for name in ("sums", "gsm8k")} <= {*shown["curves"]}
