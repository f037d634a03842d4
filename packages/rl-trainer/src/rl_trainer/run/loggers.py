"""Copies a run's metrics to TensorBoard, Weights & Biases and MLflow. Their failures cost the run nothing."""

import contextlib
import json
import logging
import math
import os
import queue
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from rl_config import Config, ConfigError
from rl_config.support.redaction import redacted
from rl_trainer.callbacks import Observer
from rl_trainer.metrics import Metrics
from rl_trainer.run.files import json_line, write_text
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.identity import flatten_config

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 60


class _Logger(NamedTuple):
    id: str
    """Of its run, for a resume to continue."""
    write: Callable[[int, Metrics], object]
    close: Callable[[bool], object]
    """Is told whether the run reached its end."""


def check_loggers(config: Config) -> None:
    for name in config.trainer.loggers:
        if not find_spec(name):
            raise ConfigError(f"trainer.loggers: {name} is not installed. Install rl-trainer[{name}].")


@contextlib.contextmanager
def open_loggers(config: Config, folder: RunFolder) -> Iterator[Observer]:
    """Yields an observer that never waits: each logger sends on a thread of its own."""
    file, ids, senders = folder.path / "loggers.json", dict[str, str](), []
    if folder.resume_step:
        with contextlib.suppress(OSError, ValueError):
            ids = json.loads(file.read_text())
    else:
        file.unlink(missing_ok=True)
    for name in dict.fromkeys(config.trainer.loggers):
        try:
            logger = _OPENERS[name](config, folder, ids.get(name))
        except Exception as error:
            log.warning("trainer.loggers: %s didn't start, and the run goes on without it. %s", name, error)
            continue
        senders.append(sender := _Sender(name, logger))
        for line in [] if name in ids else folder.history():
            sender.queue.put((line.pop("step"), line))
        ids[name] = logger.id
        write_text(file, json_line(ids))

    finished = False
    try:
        yield _Loggers(senders)
        finished = True
    finally:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for sender in senders:
            sender.queue.put(finished)
        for sender in senders:
            sender.join(deadline - time.monotonic())
            if sender.is_alive():
                log.warning("trainer.loggers: %s hasn't taken the last steps, and is left behind.", sender.name)


class _Loggers(Observer):
    def __init__(self, senders: list["_Sender"]) -> None:
        self._senders = senders

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        for sender in self._senders:
            sender.queue.put((step, dict(metrics)))

    def validated(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        self.stepped(step, metrics)


class _Sender(threading.Thread):
    def __init__(self, name: str, logger: _Logger) -> None:
        super().__init__(name=name, daemon=True)
        self.queue: queue.SimpleQueue[tuple[int, Mapping[str, float | None]] | bool] = queue.SimpleQueue()
        self._logger, self._warned = logger, False
        self.start()

    def run(self) -> None:
        while not isinstance(item := self.queue.get(), bool):
            finite = {name: value for name, value in item[1].items() if value is not None and math.isfinite(value)}
            self._try(self._logger.write, item[0], finite)
        self._try(self._logger.close, item)

    def _try(self, call: Callable[..., object], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            if not self._warned:
                self._warned = True
                log.warning("trainer.loggers: %s failed, so it may lack steps. The run goes on. %s", self.name, error)


def _tensorboard(config: Config, folder: RunFolder, id: str | None) -> _Logger:
    from torch.utils.tensorboard import SummaryWriter

    # The steps after the checkpoint are done again, and `purge_step` hides their first values.
    writer = SummaryWriter(folder.path / "tensorboard", purge_step=folder.resume_step + 1 if id else 0)

    def write(step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return _Logger("tensorboard", write, lambda _: writer.close())


def _wandb(config: Config, folder: RunFolder, id: str | None) -> _Logger:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # W&B's description of a run has the command line, in which an override may give a key.
    private: dict[str, Any] = {"x_disable_meta": True} if any(redacted(word) != word for word in sys.argv) else {}
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "rl-stack"),
        name=os.environ.get("WANDB_NAME", folder.path.name),
        dir=os.environ.get("WANDB_DIR", folder.path),
        id=id,
        resume="allow" if id else None,
        config=flatten_config(config),
        reinit="create_new",
        settings=wandb.Settings(console="off", finish_timeout=_CLOSING_SECONDS - 10, **private),
    )
    # W&B drops whatever comes for a step of its own that has passed, as the first steps after a resume may.
    run.define_metric("*", step_metric="step")
    return _Logger(run.id, lambda step, metrics: run.log({**metrics, "step": step}), lambda ok: run.finish(int(not ok)))


def _mlflow(config: Config, folder: RunFolder, id: str | None) -> _Logger:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # With its own 7, a server that is down would hold up the start for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException

    client = MlflowClient()
    if id:
        client.update_run(id, status="RUNNING")
    else:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rl-stack")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        id = str(client.create_run(experiment, run_name=folder.path.name).info.run_id)
        params = {_mlflow_name(key): str(value) for key, value in flatten_config(config).items()}
        client.log_batch(id, params=[Param(key, value) for key, value in params.items()])

    def write(step: int, metrics: Metrics) -> None:
        now = int(time.time() * 1000)
        points = [Metric(_mlflow_name(name), value, now, step) for name, value in metrics.items()]
        try:
            client.log_batch(id, points)
        except MlflowException as error:
            # A store may refuse a whole batch for one name: files can't hold both `val/a` and `val/a/reward`.
            if error.error_code != "INVALID_PARAMETER_VALUE" and str(client.tracking_uri).startswith("http"):
                raise
            for point in points:
                with contextlib.suppress(MlflowException):
                    client.log_batch(id, [point])
            raise

    return _Logger(id, write, lambda finished: client.set_terminated(id, "FINISHED" if finished else "KILLED"))


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters, 250 at most, and no name that would be another as a path."""
    parts = re.sub(r"[^/\w.\- ]", "_", name).split("/")
    name = "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)
    if len(data := name.encode()) > 250:
        name = f"{data[:240].decode(errors='ignore')}-{zlib.crc32(data):08x}"
    return name


_OPENERS = {"mlflow": _mlflow, "tensorboard": _tensorboard, "wandb": _wandb}
