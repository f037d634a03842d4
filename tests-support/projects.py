"""A user's project on a tiny model, and the placements that the docs promise."""

import json
import re
import string
from pathlib import Path

REWARD = """
def vowels(completion):
    share = sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)
    return {"score": share + len(completion) / 1000, "some": share > 0}
"""

# Overrides beside actor.devices=16; total devices; rollout offset; devices that train; devices that sample.
PLACEMENTS = [
    ("rollout.devices=32 cluster.colocate=false", 48, 16, range(16), range(16, 48)),
    ("rollout.devices=32", 32, 0, range(16), range(32)),
    ("rollout.devices=0", 16, 0, range(16), range(16)),
    ("rollout.devices=8", 16, 0, range(16), range(8)),
    ("rollout.devices=16", 16, 0, range(16), range(16)),
    ("rollout.devices=32 trainer.mode=train_only cluster.colocate=false", 16, 0, range(16), range(0)),
    ("rollout.devices=32 trainer.mode=rollout_only cluster.colocate=false", 32, 0, range(0), range(32)),
    ("rollout.devices=32 rollout.backend=external", 16, 16, range(16), range(0)),
    ("rollout.devices=32 rollout.backend=external trainer.mode=rollout_only", 16, 0, range(0), range(0)),
]


def write_project(folder):
    """A config for a tiny model, six prompts and a reward."""
    import tiny

    prompts = ["a", "one two", "what is 1+1?", "say it", "b c d e f g", "hello"]
    rows = [json.dumps({"prompt": prompt, "answer": str(index)}) + "\n" for index, prompt in enumerate(prompts)]
    (folder / "train.jsonl").write_text("".join(rows))
    (folder / "val.jsonl").write_text("".join(rows[:3]))
    (folder / "reward.py").write_text(REWARD)
    config = {
        "model": {"path": tiny.model_path(), "dtype": "float32"},
        "data": {"train": "train.jsonl", "val": "val.jsonl"},
        "reward": {"functions": "reward.py:vowels", "workers": 1},
        "rollout": {"samples_per_prompt": 4, "max_new_tokens": 10},
        "actor": {"optimizer": {"lr": 1e-3}},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 2, "prompts_per_step": 2, "output_dir": "run"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def run_project(project, *overrides, name="run", **arguments):
    """Trains into the folder `name` and returns the metrics, without the timings."""
    from rl_config import load_config
    from rl_trainer import train

    own = ["reward.functions=[]"] if "rewards" in arguments else []
    config = load_config(project / "config.yaml", [f"trainer.output_dir={project / name}", *own, *overrides])
    history = train(config, **arguments)
    return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in history]


def reward_model(folder):
    """Saves a tiny classifier, and returns a function that scores a line of a samples file with plain transformers."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    import tiny

    torch.manual_seed(1)
    config = AutoConfig.from_pretrained(tiny.model_path("qwen3"), num_labels=1, pad_token_id=tiny.PAD)
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny.tokenizer()
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}?{% endfor %}"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def score(line):
        messages = line["prompt"] + (line.get("messages") or [{"role": "assistant", "content": line["completion"]}])
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()

    return score


def judge(path):
    """The settings of a judge whose verdict is its last letter or digit, and that verdict by plain transformers."""
    import tiny

    model, tokenizer, signs = tiny.reference(path), tiny.tokenizer(), string.ascii_lowercase + string.digits
    scores = {sign: index / 10 for index, sign in enumerate(signs)}

    def score(line):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{line['completion']}?"}], return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        found = re.findall(r"\w", tokenizer.decode(ids, skip_special_tokens=True))
        return scores[found[-1]] if found else None

    return {"prompt": "{completion}?", "pattern": r"\w", "scores": scores, "max_new_tokens": 4}, score


def set_reward(project, **settings):
    config = json.loads((project / "config.yaml").read_text())
    (project / "config.yaml").write_text(json.dumps(config | {"reward": settings}))


def assert_rewards(lines, *sources):
    """Each sample's reward is the sum of what `sources` give it."""
    import pytest

    scores = [[source(line) for source in sources] for line in lines]
    wanted = [None if None in own else sum(own) for own in scores]
    assert len(set(wanted)) > 2
    assert [line["reward"] for line in lines] == pytest.approx(wanted, abs=1e-4)


def samples(run):
    """The lines of all of a run's samples files."""
    return [json.loads(line) for file in sorted((run / "samples").iterdir()) for line in file.open()]


def weights(folder):
    """All of a model folder's weights, as one vector."""
    import torch

    import tiny

    return torch.nn.utils.parameters_to_vector(tiny.reference(Path(folder)).parameters()).detach()
