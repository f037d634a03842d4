"""Which checkpoints stay, and what else a run leaves alone."""

import json

import pytest

from rl_config import ConfigError
from rl_trainer.run.best import best_among
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import write_folder


@pytest.fixture
def train(rl, project):
    """Trains with a reward that has these values at these steps. Returns the last line and the checkpoints' steps."""

    def run(peaks, *overrides):
        text = f"def score(completions, trainer_state):\n    level = {peaks}.get(trainer_state.global_step, 0)\n"
        (project / "peaks.py").write_text(text + "    return [level + len(text) / 1000 for text in completions]\n")
        small = "rollout.max_new_tokens=3", "reward.functions=peaks.py:score"
        status, out, err = rl("train", "config.yaml", *small, *overrides)
        assert status == 0, err
        return out.splitlines()[-1], Checkpoints(project / "run/checkpoints").steps()

    return run


def test_a_resume_keeps_the_retention_settings_unless_they_are_given_again(train, rl, project):
    retention = "trainer.keep_best=val/reward", "trainer.keep_checkpoints=3"
    assert train({1: 1}, "trainer={steps: 5, save_every: 1}", *retention)[1] == [1, 3, 4, 5]
    last, kept = train({1: 1}, "trainer.steps=6")
    assert (last.endswith("run --step 1"), kept) == (True, [1, 4, 5, 6])
    assert "at step 1" in rl("report", "run")[1]
    assert '"best": {"step": 1,' in (project / "run/report.html").read_text()
    assert train({1: 1}, "trainer.steps=7", "trainer.keep_checkpoints=2")[1] == [1, 6, 7]
    assert train({1: 1}, "trainer.steps=8", "trainer.keep_best=null")[1] == [7, 8]


def test_only_steps_that_exist_are_named(train):
    peaks = {1: 0.9, 4: 0.8}
    train(peaks, "trainer={steps: 3, eval_every: 1, save_every: 1}")
    last, kept = train(peaks, "trainer={steps: 6, keep_checkpoints: 1, keep_best: val/reward}")
    assert (last.startswith("Step 4 had"), kept) == (True, [4, 6])


def test_the_last_line_says_if_the_base_was_best(train):
    last, kept = train({0: 1, 1: 0.5}, "trainer={keep_best: val/reward, keep_checkpoints: 1}")
    assert (last.startswith("The base model was best"), kept) == (True, [1, 2])


def test_a_validation_that_was_mostly_unscored_is_not_ranked():
    history = [
        {"step": 2, "val/reward": 0.9, "val/scored": 8, "val/failed": 0, "val/unscored": 0},
        {"step": 4, "val/reward": 1.0, "val/scored": 1, "val/failed": 0, "val/unscored": 7},
    ]
    assert best_among(history, "val/reward", [2, 4]).step == 2


def test_a_run_works_in_folders_that_are_links(train, project):
    (project / "run").mkdir()
    for name in ("checkpoints", "model"):
        (project / "disk" / name).mkdir(parents=True)
        (project / "run" / name).symlink_to(project / "disk" / name)
    train({})
    assert train({}, "trainer.steps=3")[1] == [2, 3]
    assert (project / "run/model").is_symlink()
    assert (project / "disk/model/config.json").is_file()


def test_a_link_to_a_missing_disk_does_not_start_the_run_anew(run, project):
    (project / "run").mkdir()
    (project / "run/run.json").write_text(json.dumps({"format_version": 1, "contents": {}}))
    (project / "run/checkpoints").symlink_to(project / "unmounted")
    with pytest.raises(ConfigError, match=r"is a link to .*unmounted, which doesn't exist"):
        run()


@pytest.fixture
def checkpoints(tmp_path):
    saved = Checkpoints(tmp_path / "checkpoints")
    for step in (1, 2, 3):
        saved.save(step, lambda folder: (folder / "weights").write_text("w"))
    return saved


def test_pruning_leaves_what_a_link_points_to_and_the_users_files(checkpoints, tmp_path):
    checkpoints.path(1).symlink_to(checkpoints.path(1).rename(tmp_path / "elsewhere"))
    (tmp_path / "checkpoints/.step-000001.removed").symlink_to(tmp_path / "elsewhere")
    (checkpoints.path(2) / "notes.txt").write_text("mine")
    checkpoints.save(4, lambda _: None)
    checkpoints.prune(4, 1, [])
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "kept-from-step-000002",
        "step-000004",
    ]
    assert [file.name for file in (tmp_path / "checkpoints/kept-from-step-000002").iterdir()] == ["notes.txt"]
    assert (tmp_path / "elsewhere/weights").read_text() == "w"


def test_a_checkpoint_that_is_being_read_is_pruned_later(checkpoints):
    with checkpoints.held(1):
        checkpoints.prune(3, 1, [])
        assert (checkpoints.steps(), checkpoints.fault(1)) == ([1, 3], None)
    checkpoints.prune(3, 1, [])
    with pytest.raises(ConfigError, match="no checkpoint of step 1, only of 3"), checkpoints.held(1):
        pass


def test_a_folder_that_a_kill_left_aside_is_back_before_the_next_is_written(tmp_path):
    (tmp_path / ".model.replaced").mkdir()
    (tmp_path / ".model.replaced/notes.txt").write_text("mine")
    write_folder(tmp_path / "model", lambda draft: (draft / "notes.txt").hardlink_to(tmp_path / "model/notes.txt"))
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == ["model", "model/notes.txt"]
