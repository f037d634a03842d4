"""A curriculum while sampling runs ahead of training."""

import json
from pathlib import Path

from projects import samples

# With staleness, what a sample says depends on timing. So here its reward depends on its row and its place alone.
CODE = """
def by_place(completions, answer, trainer_state, **_):
    phase = trainer_state.global_step // 9
    return [place % 2 if (int(row) + phase) % 3 == 0 else 1 for place, row in enumerate(answer)]


class Watching:
    known = 0

    def choose(self, step, count):
        assert self.known == max(step - 3, 0), (step, self.known)
        return [self.known % 6] * count

    def update(self, step, indices, rewards):
        self.known = step

    def state_dict(self):
        return self.known

    def load_state_dict(self, state):
        self.known = state
"""


def test_a_steps_prompts_follow_from_the_results_up_to_its_staleness_also_in_a_run_that_is_made_longer(run, project):
    (project / "own.py").write_text(CODE)
    for steps in (3, 7):
        run(f"data.curriculum={project}/own.py:Watching", "algorithm.max_staleness=2", f"trainer.steps={steps}")
    assert "".join(line["answer"] for line in samples(project / "run")[::8]) == "0001234"


def test_a_stale_run_that_is_killed_again_and_again_draws_the_prompts_of_an_unbroken_one(python, project):
    (project / "own.py").write_text(CODE)
    config = json.loads((project / "config.yaml").read_text())
    sources = [{"path": "train.jsonl", "weight": 2}, {"path": "val.jsonl", "weight": 1}]
    config["data"] = {"train": sources, "curriculum": "adaptive"}
    config["reward"]["functions"], config["algorithm"] = "own.py:by_place", {"max_staleness": 2}
    config["rollout"]["samples_per_prompt"] = 2
    (project / "config.yaml").write_text(json.dumps(config))
    kills = python(Path(__file__).with_name("killing.py"), project, 5).splitlines()
    assert len(list(filter(None, kills))) == 5
    killed, unbroken = ([(s["source"], s["answer"]) for s in samples(project / name)] for name in ("run", "unbroken"))
    assert killed == unbroken
