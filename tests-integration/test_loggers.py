"""The real libraries, with their stores in a temporary folder and nothing sent anywhere."""

import json
import shutil
import struct

import pytest

import projects
from rl_trainer.run.files import read_lines
from run_fixtures import offline_loggers  # noqa: F401

pytestmark = pytest.mark.usefixtures("offline_loggers")


def wandb_rows(file):
    """A .wandb file is a header and a LevelDB log: blocks of 32 KiB, which hold records or parts of them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            if items := Record.FromString(parts).history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            parts = b""


def test_all_three_get_every_step_and_a_resume_continues_their_runs(project, caplog):
    import wandb
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def reward(completion):
        odd = ("odd (name)", "a//b", "../up", "end/", "é" * 300)
        return {"score": len(completion), **dict.fromkeys(odd, 1)}

    def train(*overrides):
        projects.run_project(project, "trainer.save_every=1", *overrides, rewards=reward)

    run, loggers = project / "run", "trainer.loggers=[tensorboard,wandb,mlflow]"
    train("trainer.steps=1")  # The loggers catch up on this step.
    train("trainer.steps=2", loggers)
    shutil.rmtree(run / "checkpoints" / "step-000002")  # As after a kill, step 2 is done twice.
    train("trainer.steps=3", loggers)
    wandb.teardown()
    assert "trainer.loggers: " not in caplog.text

    history, ids = read_lines(run / "metrics.jsonl"), json.loads((run / "loggers.json").read_text())
    client, board = MlflowClient(), EventAccumulator(str(run / "tensorboard")).Reload()
    (tracked,) = client.search_runs([client.get_experiment_by_name("rl-stack").experiment_id])
    assert (tracked.info.status, tracked.data.params["rollout.samples_per_prompt"]) == ("FINISHED", "4")
    assert {"reward/odd _name_", "reward/a/_/b", "reward/_../up", "reward/end/_"} <= tracked.data.metrics.keys()
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{ids['wandb']}.wandb"}
    rows = [row for file in files for row in wandb_rows(file)]
    for name in ("reward/mean", "time/step"):
        expected = {line["step"]: line[name] for line in history[1:]}
        assert [event.step for event in board.Scalars(name)] == [1, 2, 3]
        assert {event.step: event.value for event in board.Scalars(name)} == pytest.approx(expected)
        assert {point.step: point.value for point in client.get_metric_history(ids["mlflow"], name)} == expected
        assert {row["step"]: row[name] for row in rows if name in row} == expected
    assert [event.step for event in board.Scalars("val/reward")] == [0, 1, 3]


def test_a_logger_that_breaks_or_cannot_start_is_named_once_and_training_goes_on(project, caplog):
    def reward(completion):
        shutil.rmtree(project / "mlruns", ignore_errors=True)
        return len(completion)

    (project / "run").mkdir()
    (project / "run" / "tensorboard").write_text("in the way")
    history = projects.run_project(project, "trainer.loggers=[tensorboard,mlflow]", rewards=reward)
    assert [line["step"] for line in history] == [0, 1, 2]
    assert [caplog.text.count(text) for text in ("tensorboard didn't start", "mlflow failed")] == [1, 1]
