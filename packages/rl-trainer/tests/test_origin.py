"""A run knows its models and its code."""

import json
import re
import shutil
from importlib.metadata import version

import pytest

import projects
import tiny
from rl_config import ConfigError, load_config
from rl_trainer.given import Given
from rl_trainer.run.code import code_pieces
from rl_trainer.run.origin import read_origin

PEAK = """
def score(completions, trainer_state):
    return [{peaks}.get(trainer_state.global_step, 0) + len(text) / 1000 for text in completions]
"""


def test_a_moved_project_resumes_and_another_model_at_the_same_path_is_refused(tmp_path, snapshot):
    (first := tmp_path / "first").mkdir()
    shutil.copytree(tiny.model_path(), projects.write_project(first) / "base")
    projects.run_project(first, f"model.path={first / 'base'}", "trainer.steps=1")
    assert read_origin(first / "run")["versions"]["rl-trainer"] == version("rl-trainer")

    moved = first.rename(tmp_path / "moved")
    assert len(projects.run_project(moved, f"model.path={moved / 'base'}")) == 3
    tiny.save_model(moved / "base", initializer_range=0.3)
    before = snapshot(moved / "run")
    with pytest.raises(ConfigError, match=r"model\.path: .*base is not the model that .* began with: its config"):
        projects.run_project(moved, f"model.path={moved / 'base'}", "trainer.steps=3")
    assert snapshot(moved / "run") == before


def test_after_an_edit_a_finished_run_is_refused_and_a_longer_one_ranks_only_new_scores(rl, project, caplog):
    settings = "train", "config.yaml", "reward.functions=peak.py:score", "trainer.keep_checkpoints=1"
    (project / "peak.py").write_text(PEAK.format(peaks={0: 5, 1: 9}))
    assert "Step 1 had the highest" in rl(*settings, "trainer.keep_best=val/reward")[1]

    (project / "peak.py").write_text("# A comment is no edit.\n" + PEAK.format(peaks={0: 5, 1: 9}))
    assert rl(*settings)[0] == 0
    # In another folder, since this process keeps the module that it has loaded.
    (project / "new").mkdir()
    (project / "new/peak.py").write_text(PEAK.format(peaks={3: 0.5}))
    settings += ("reward.functions=new/peak.py:score",)
    status, _, err = rl(*settings)
    assert (status, f"{project}/new/peak.py has changed" in err, "raise trainer.steps" in err) == (2, True, True)

    status, out, _ = rl(*settings, "trainer.steps=5")
    assert (status, "goes on after step 2 with other code" in caplog.text) == (0, True)
    assert out.splitlines()[-1].startswith("Step 3 had the highest")
    assert "val/reward: 0.5" in out
    assert [path.name[-1] for path in sorted((project / "run/checkpoints").iterdir())] == ["1", "3", "5"]
    assert json.loads((project / "run/run.json").read_text())["origin"]["edits"][0]["first_step"] == 3
    row = rl("report", "run")[1].splitlines()[1]
    assert "code edited before step 3" in row
    assert max(map(float, re.findall(r"(\S+) ->", row))) < 1


@pytest.mark.parametrize(
    "override",
    [
        "reward.functions={folder}/main.py:f",
        "reward.functions=main:f",
        "rollout.tools={folder}/main.py",
        "rollout.tools={folder}/tools.yaml",
        "rollout.environment={folder}/main.py:f",
        "rollout.agent={folder}/main.py:f",
        "algorithm.loss={folder}/main.py:f",
    ],
)
def test_a_file_that_the_code_imports_counts(tmp_path, monkeypatch, override):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "tools.yaml").write_text("tools:\n- class_name: main.f\n")
    (tmp_path / "main.py").write_text("import json\ndef f():\n    from parts import first\n")
    (tmp_path / "parts/first.py").write_text("from .second import LIMIT\n")
    config, found = load_config(None, [override.format(folder=tmp_path)]), []
    for limit in (1, 2):
        (tmp_path / "parts/second.py").write_text(f"LIMIT = {limit}\n")
        found.append(set(code_pieces(config, Given()).values()))
    assert [piece.label for piece in found[1] - found[0]] == [str(tmp_path / "parts/second.py")]


def test_functions_from_python_and_short_values_from_the_environment_count(monkeypatch):
    def pieces(source="", scale="1", key="first-made-up-key"):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("ACCESS", key)
        names = {"__name__": "notebook"}
        exec(f"BONUS = 1\ndef part(x): return x + BONUS\ndef score(x): return part(x)\n{source}", names)
        function = {"name": "exact_match", "kwargs": {"scale": "${oc.env:SCALE}", "access": "${oc.env:ACCESS}"}}
        return code_pieces(load_config({"reward": {"functions": [function]}}), Given(rewards=[(names["score"], 2)]))

    assert pieces() == pieces("def unused(): pass") == pieces(key="other-made-up-key")
    assert pieces() not in [pieces("BONUS = 2"), pieces("def part(x): return -x"), pieces(scale="2")]
