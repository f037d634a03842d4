import json
import os
import shutil
import signal
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest

import tiny
from rl_config import ConfigError
from rl_engines import FsdpEngine
from rl_engines.checkpoint import writer_of
from rl_trainer import Interrupted, TrainingError
from rl_trainer.algorithms.update import Updater
from rl_trainer.errors import WorkerLost
from rl_trainer.run.checkpoints import Checkpoints, read_checksums
from rl_trainer.runtime import workers

# Six prompts at two a step, so an epoch ends with step 3.
SETTINGS = (
    "trainer.steps=5",
    "trainer.eval_every=3",
    "algorithm.kl_coef=0.1",
    "algorithm.updates_per_step=2",
    "actor.optimizer={lr: 1e-2, schedule: cosine, warmup_steps: 2}",
)


@pytest.fixture
def during_step(monkeypatch):
    """Does something once, just before that step's update."""

    def arrange(step, action):
        original, pending = Updater.update, [action]

        def update(updater, batch, current):
            if current == step and pending:
                pending.pop()()
            return original(updater, batch, current)

        monkeypatch.setattr(Updater, "update", update)

    return arrange


def crash():
    raise ArithmeticError


@pytest.fixture
def finishes_like_an_unbroken_run(run, project, snapshot):
    def contents(name, files):
        """safetensors writes the metadata in a header in any order, which changes the checksums too."""
        if name.endswith("checkpoint.json"):
            return json.loads(files[name]) | {"crc32": None}
        if not name.endswith(".safetensors"):
            return files[name]
        end = 8 + int.from_bytes(files[name][:8], "little")
        return json.loads(files[name][8:end]), files[name][end:]

    def check(*overrides):
        assert run(*overrides) == run(*overrides, name="unbroken")
        resumed, unbroken = snapshot(project / "run"), snapshot(project / "unbroken")
        compared = [
            name for name in unbroken if name not in ("config.yaml", "metrics.jsonl", "report.html", "warnings.jsonl")
        ]
        assert {"model/model.safetensors", "samples/step-000002.jsonl"} <= set(compared)
        assert [name for name in compared if contents(name, resumed) != contents(name, unbroken)] == []

    return check


@pytest.mark.parametrize(
    ("step", "number", "dtype"),
    [(2, signal.SIGINT, "float32"), (3, signal.SIGTERM, "float32"), (5, signal.SIGINT, "bfloat16")],
)
def test_a_signal_saves_and_the_run_resumes(
    run, project, during_step, finishes_like_an_unbroken_run, step, number, dtype
):
    during_step(step, lambda: os.kill(os.getpid(), number))
    with pytest.raises(Interrupted):
        run(*SETTINGS, f"model.dtype={dtype}")
    assert [path.name for path in (project / "run" / "checkpoints").iterdir()] == [f"step-00000{step}"]
    finishes_like_an_unbroken_run(*SETTINGS, f"model.dtype={dtype}")


def test_a_signal_during_scoring_does_not_wait_for_it(run, project):
    trainer = os.getpid()

    def stalls(completions, trainer_state):
        if trainer_state.global_step:
            os.kill(trainer, signal.SIGTERM)
            time.sleep(600)
        return [len(set(text)) for text in completions]

    with pytest.raises(Interrupted):
        run("reward.timeout_seconds=600", rewards=stalls)
    assert (project / "run" / "checkpoints" / "step-000001").is_dir()


def test_a_long_run_saves_by_time(run, project, during_step):
    during_step(2, crash)
    with pytest.raises(ArithmeticError):
        run("trainer.save_every_minutes=1e-9")
    assert (project / "run" / "checkpoints" / "step-000001").is_dir()


@pytest.mark.parametrize("save_every", [0, 2, 3])
def test_steps_after_the_last_checkpoint_are_done_again(
    run, project, during_step, finishes_like_an_unbroken_run, save_every
):
    during_step(4, crash)
    with pytest.raises(ArithmeticError):
        run(*SETTINGS, f"trainer.save_every={save_every}")
    with (project / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    finishes_like_an_unbroken_run(*SETTINGS, f"trainer.save_every={save_every}")


def test_a_run_restarts_after_a_lost_worker_but_only_so_often(rl, caplog, during_step, finishes_like_an_unbroken_run):
    def lose():
        raise WorkerLost("Rank 1 died.")

    for step in (2, 3, 4):
        during_step(step, lose)
    status, _, err = rl("train", "config.yaml", *SETTINGS, "trainer.save_every=2", "trainer.max_restarts=2")
    assert (status, caplog.text.count("Restart "), err.splitlines()[-1]) == (1, 2, "error: Rank 1 died.")
    finishes_like_an_unbroken_run(*SETTINGS, "trainer.save_every=2")


def test_a_finished_run_can_be_run_again_or_extended(run, finishes_like_an_unbroken_run):
    assert run("trainer.eval_every=2") == run("trainer.eval_every=2")
    finishes_like_an_unbroken_run("trainer.eval_every=2", "trainer.steps=4")


def test_a_failed_save_leaves_the_only_checkpoint_whole(run, project, monkeypatch, finishes_like_an_unbroken_run):
    settings, save, calls = (
        ("trainer.steps=3", "trainer.save_every=1", "trainer.keep_checkpoints=1"),
        FsdpEngine.save,
        [],
    )

    def full_disk(engine, folder):
        save(engine, folder)
        calls.append(folder)
        if len(calls) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(FsdpEngine, "save", full_disk)
    with pytest.raises(TrainingError, match=r"The disk is full.*resumes from the last whole checkpoint"):
        run(*settings)
    assert [path.name for path in (project / "run" / "checkpoints").iterdir()] == ["step-000001"]
    (project / "run" / "checkpoints" / ".step-000002.partial" / "actor").mkdir(parents=True)
    finishes_like_an_unbroken_run(*settings)


@pytest.mark.parametrize("fault", ["is missing or has the wrong size", "has changed since it was written"])
def test_a_damaged_checkpoint_is_named_and_passed_over(run, project, caplog, finishes_like_an_unbroken_run, fault):
    run("trainer.save_every=1")
    shard = next((project / "run" / "checkpoints" / "step-000002" / "actor" / "optimizer").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-8] + b"\1" * 8 * ("changed" in fault))
    finishes_like_an_unbroken_run("trainer.save_every=1")
    assert f"optimizer/{shard.name} {fault}. Resuming after step 1" in caplog.text


def test_only_ranks_read_tensors_for_their_sums_and_a_branch_passes_over_damage(run, project, caplog, monkeypatch):
    opened, by_ranks, open_file = [], [], Path.open

    def noting_open(file, mode="r", *arguments, **options):
        if mode == "rb" and file.name.startswith("shard-"):
            opened.append(file)
        return open_file(file, mode, *arguments, **options)

    def noting_read(folder, names):
        by_ranks.extend(folder / name for name in names)
        return read_checksums(folder, names)

    monkeypatch.setattr(Path, "open", noting_open)
    monkeypatch.setattr(workers, "read_checksums", noting_read)
    run("trainer.save_every=1")
    shard = next((project / "run/checkpoints/step-000002/actor/weights").glob("*.safetensors"))
    with open(shard, "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\1" * 8)
    lines = run(f"trainer.resume_from={project / 'run'}", "trainer.steps=3", name="branch")
    assert [line["step"] for line in lines if "reward/mean" in line] == [2, 3]
    assert caplog.text.count(f"weights/{shard.name} has changed since it was written. Resuming after step 1") == 1
    assert shard in opened
    assert sorted(opened) == sorted(by_ranks)
    assert writer_of(str(shard)) == 0


@pytest.mark.parametrize(("ranks", "shares"), [(3, [[1], [2, 4], [0, 3]]), (2, [[0, 1, 4], [2, 3]])])
def test_each_file_is_summed_once_and_by_its_writer_if_that_rank_runs(tmp_path, ranks, shares):
    names = [f"shard-0000{rank + 1}-model-0000{file}.safetensors" for file, rank in enumerate([2, 0, 1, 5])] + ["other"]
    for name in names:
        (tmp_path / name).write_text(name)
    for rank, share in enumerate(shares):
        found = workers.EngineWorker.checksums(SimpleNamespace(rank=rank, world_size=ranks), tmp_path, names)
        assert found == {names[place]: zlib.crc32(names[place].encode()) for place in share}


def test_a_checkpoint_without_checksums_is_damaged(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, lambda folder: (folder / "weights").write_text("1 2 3"))
    assert checkpoints.fault(1) is None
    file = checkpoints.path(1) / "checkpoint.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest | {"crc32": {}}))
    assert checkpoints.fault(1) == "weights has changed since it was written"
    del manifest["crc32"]
    file.write_text(json.dumps(manifest))
    assert checkpoints.fault(1) == "checkpoint.json can't be read"


def test_contradicting_settings_are_refused_and_nothing_changes(run, project, snapshot):
    run()
    (project / "other.jsonl").write_text((project / "train.jsonl").read_text().replace("hello", "bye"))
    before = snapshot(project / "run")
    for override, message in [
        ("trainer.seed=1", r"trainer\.seed is 1, but was 0"),
        ("rollout.samples_per_prompt=2", r"rollout\.samples_per_prompt is 2, but was 4"),
        ("actor.optimizer.lr=1", r"actor\.optimizer\.lr"),
        (f"model.path={tiny.model_path('qwen3')}", r"model\.path"),
        (f"data.train={project / 'other.jsonl'}", r"data\.train is 6 rows with checksum"),
        ("reward.functions=exact_match", r"reward\.functions"),
        ("trainer.steps=1", "is at step 2"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run(override)
    with filelock.FileLock(project / "run" / ".lock"), pytest.raises(ConfigError, match="another run is using"):
        run()
    assert snapshot(project / "run") == before

    manifest = project / "run" / "run.json"
    manifest.write_text(json.dumps({**json.loads(before["run.json"]), "format_version": 99}))
    with pytest.raises(ConfigError, match="needs a newer rl-trainer"):
        run()
    manifest.write_bytes(before["run.json"])
    shutil.rmtree(project / "run" / "checkpoints")
    with pytest.raises(ConfigError, match="holds a trained model, but no checkpoint"):
        run()


def test_moved_data_and_settings_of_speed_do_not_stop_a_resume(run, project):
    run()
    moved = (project / "train.jsonl").rename(project / "moved.jsonl")
    assert len(run(f"data.train={moved}", "actor.max_tokens_per_micro_batch=30", "trainer.steps=3")) == 4


def test_a_folder_with_other_files_of_those_names_is_left_alone(run, project, snapshot):
    before = snapshot(project)
    with pytest.raises(ConfigError, match=r"not a run folder, and its config\.yaml would be lost"):
        run(name=".")
    assert {name: data for name, data in snapshot(project).items() if "__pycache__" not in name} == before
