import json

import tiny
from rl_config import load_config
from rl_trainer.commands.scoring import score_file

REWARDS = """
def ids(completion_ids, **kwargs):
    return [len(own) for own in completion_ids]

def group(args, samples):
    return [len(samples)] * len(samples)

def sees(messages, truncated):
    return {"score": 0, "system": messages[0]["content"] == "S", "cut": truncated}
"""


def test_written_completions_get_ids_groups_the_system_prompt_and_their_cut(tmp_path):
    rows = [
        {"prompt": "a", "completion": "four", "finish_reason": "length"},
        {"prompt": "a", "completion": "four", "completion_ids": [1]},
        {"prompt": "b", "completion": [{"role": "assistant", "content": "no"}]},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "r.py").write_text(REWARDS)
    reward = {"functions": [f"r.py:{name}" for name in ("ids", "group", "sees")], "workers": 1}
    settings = {"model": {"path": str(tiny.model_path())}, "data": {"system_prompt": "S"}, "reward": reward}
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    scores = score_file(load_config(tmp_path / "config.yaml", []), tmp_path / "rows.jsonl")
    seen = [[score.metrics[name] for name in ("ids", "group", "system", "cut")] for score in scores]
    assert seen == [[4, 2, 1, 1], [1, 2, 1, 0], [2, 1, 1, 0]]
