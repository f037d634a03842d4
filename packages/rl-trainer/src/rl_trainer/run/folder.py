"""Opens a run folder, new or to be resumed, and writes to it."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from rl_config import Config, ConfigError, load_config, to_yaml
from rl_trainer.run import identity
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import json_line, read_lines, step_name, sync, write_folder, write_text

FORMAT_VERSION = 1
_OUTPUTS = ("config.yaml", "metrics.jsonl", "samples", "validation", "batches", "checkpoints", "model")


@contextlib.contextmanager
def open_run(config: Config, contents: Mapping[str, str]) -> Iterator["RunFolder"]:
    """Holds the folder against other runs, and refuses one that this run can't continue. It changes nothing there."""
    path = Path(str(config.trainer.output_dir))
    created, lock = not path.exists(), filelock.FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"trainer.output_dir: another run is using {path}.") from None
    except OSError as error:
        raise ConfigError(f"trainer.output_dir: can't write to {path}: {error.strerror}.") from None
    try:
        yield RunFolder(path, config, contents)
    finally:
        lock.release()
        if created and {entry.name for entry in path.glob("*")} <= {".lock"}:
            (path / ".lock").unlink(missing_ok=True)
            path.rmdir()


class RunFolder:
    def __init__(self, path: Path, config: Config, contents: Mapping[str, str]) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self._contents, self._metrics = contents, path / "metrics.jsonl"
        self._trainer = config.trainer
        self.reopen(config)

    def reopen(self, config: Config) -> None:
        """Finds the step to resume after."""
        self.resume_step = self._saved_step = self._check(config)
        self._saved_at = time.monotonic()
        self._last_line: dict[str, Any] = {}

    def begin(self, config: Config) -> None:
        """Records the settings, and forgets the steps after the checkpoint, which are about to be done again."""
        write_text(self.path / "run.json", json_line({"format_version": FORMAT_VERSION, "contents": self._contents}))
        write_text(self.path / "config.yaml", to_yaml(config))
        kept = [line for line in self.history() if self.resume_step and line["step"] <= self.resume_step]
        write_text(self._metrics, "".join(map(json_line, kept)))
        self._last_line = kept[-1] if kept else {}
        patterns = ("samples/step-*.jsonl", "validation/step-*.jsonl", "batches/step-*.safetensors")
        for file in [file for pattern in patterns for file in self.path.glob(pattern)]:
            number = file.stem.removeprefix("step-")
            if number.isdigit() and (int(number) > self.resume_step or not self.resume_step):
                file.unlink()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Starts the step's line of `metrics.jsonl`, or adds to it."""
        if self._last_line.get("step") == step:
            earlier = self._metrics.read_text().splitlines(keepends=True)[:-1]
            self._last_line |= metrics
            write_text(self._metrics, "".join(earlier) + json_line(self._last_line))
        else:
            self._last_line = {"step": step, **metrics}
            with self._metrics.open("a") as file:
                file.write(json_line(self._last_line))

    def history(self) -> list[dict[str, Any]]:
        try:
            return read_lines(self._metrics)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{self._metrics} has a line that is not JSON: {error.doc[:80]!r}. Remove it.") from None

    def has_validation(self, step: int) -> bool:
        return self._last_line.get("step") == step and "val/reward" in self._last_line

    def write_samples(self, kind: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        write_text(samples_file(self.path, kind, step), "".join(map(json_line, records)))

    def save_checkpoint(self, step: int, write: Callable[[Path], None]) -> None:
        """Writes nothing if that step is saved already, or is step 0. Older ones go only once this one is whole."""
        if step > self._saved_step:
            sync(self._metrics)
            self.checkpoints.save(step, write)
            self._saved_step, self._saved_at = step, time.monotonic()
        if step:
            self.checkpoints.prune(step, self._trainer.keep_checkpoints, spare=self.best_step())

    def best_step(self) -> int | None:
        return best_step(self.history(), self._trainer.keep_best) if self._trainer.keep_best else None

    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def save_model(self, write: Callable[[Path], None]) -> None:
        write_folder(self.path / "model", write)

    def _check(self, config: Config) -> int:
        """The step after which `config` continues this folder's run."""
        elsewhere = "Choose another trainer.output_dir"
        if not (self.path / "run.json").exists():
            if taken := [name for name in _OUTPUTS if os.path.lexists(self.path / name)]:
                raise ConfigError(f"{self.path} is not a run folder, and its {taken[0]} would be lost. {elsewhere}.")
            return 0
        try:
            saved = json.loads((self.path / "run.json").read_text())
            version, saved_contents = saved["format_version"], saved["contents"]
        except (ValueError, KeyError):
            raise ConfigError(f"{self.path / 'run.json'} is damaged. {elsewhere}.") from None
        if version > FORMAT_VERSION:
            raise ConfigError(f"{self.path} has format version {version}, which needs a newer rl-trainer.")

        step = self.checkpoints.last_whole()
        if not step and (self.path / "model").exists():
            raise ConfigError(f"{self.path} holds a trained model, but no checkpoint to resume from. {elsewhere}.")
        # A run that failed before its first step has nothing to protect, and its settings may be what failed.
        if step or any(line["step"] for line in self.history()):
            saved_config = load_config(self.path / "config.yaml")
            if differences := identity.differences(saved_config, saved_contents, config, self._contents):
                raise ConfigError(
                    f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                    f"{elsewhere}, or resume with the same settings."
                )
        if step > config.trainer.steps:
            raise ConfigError(
                f"trainer.steps is {config.trainer.steps}, but {self.path} is at step {step}. {elsewhere}."
            )
        return step


def best_step(history: list[dict[str, Any]], metric: str) -> int | None:
    """The first trained step with the highest value."""
    seen = sorted({name for line in history for name in line if name.startswith("val/")})
    if seen and metric not in seen:
        raise ConfigError(f"trainer.keep_best={metric} is not among the validation's metrics: {', '.join(seen)}.")
    scored = [line for line in history if line["step"] and line.get(metric) is not None]
    return max(scored, key=lambda line: line[metric])["step"] if scored else None


def samples_file(run: Path, kind: str, step: int) -> Path:
    return run / kind / f"{step_name(step)}.jsonl"
