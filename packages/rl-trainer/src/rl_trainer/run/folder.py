"""Opens a run folder, new or to be resumed, and writes to it."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from rl_config import Config, ConfigError, load_stored, to_yaml
from rl_trainer.run import identity, origin
from rl_trainer.run.best import best_among, by_code, check_metric
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.code import Piece
from rl_trainer.run.files import (
    json_line,
    read_lines,
    step_name,
    sync,
    write_bytes,
    write_records,
    write_text,
)
from rl_trainer.run.logs import WARNINGS, Warnings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_OUTPUTS = ("config.yaml", "metrics.jsonl", WARNINGS, "samples", "validation", "batches", "checkpoints", "model")
_ELSEWHERE = "Choose another trainer.output_dir"


@contextlib.contextmanager
def open_run(
    config: Config, contents: Mapping[str, str], code: Mapping[str, Piece], warnings: Warnings
) -> Iterator["RunFolder"]:
    """Holds the folder against other runs, and refuses one that this run can't continue. It changes nothing there.

    `config` gets the settings that a resume inherits.
    """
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
        yield RunFolder(path, config, contents, code, warnings)
    finally:
        lock.release()
        if created and {entry.name for entry in path.glob("*")} <= {".lock"}:
            (path / ".lock").unlink(missing_ok=True)
            path.rmdir()


def stored_config(run: Path) -> Config:
    """A run's settings, with each secret as `${...}` text."""
    return load_stored(run / "config.yaml")


class RunFolder:
    def __init__(
        self, path: Path, config: Config, contents: Mapping[str, str], code: Mapping[str, Piece], warnings: Warnings
    ) -> None:
        self.path, self.checkpoints, self.warnings = path, Checkpoints(path / "checkpoints"), warnings
        self._contents, self._code, self._metrics = contents, code, path / "metrics.jsonl"
        self._trainer = config.trainer
        self._models: dict[str, origin.ModelRecord] = {}
        self.reopen(config)

    def reopen(self, config: Config) -> None:
        """Finds the step to resume after."""
        self.resume_step = self._saved_step = self._last_checkpoint()
        self._saved_at = time.monotonic()
        self._last_line: dict[str, Any] = {}
        self._origin = origin.Origin(models={}, code={}, edits=[], versions={}, earlier_versions=[])
        # A run that failed before its first step has nothing to protect, and its settings may be what failed.
        if self.resume_step or any(line["step"] for line in self.history()):
            self._check_resume(config)

    def check_models(self, config: Config) -> None:
        """Refuses other models than the run began with. It reads them whole, and so comes after the cheap checks."""
        self._models = origin.record_models(config)
        origin.check_models(self.path, self._origin["models"], self._models)

    def begin(self, config: Config) -> None:
        """Records the settings, and forgets the steps after the checkpoint, which are about to be done again."""
        self._update_origin()
        manifest = {"format_version": FORMAT_VERSION, "contents": self._contents, "origin": self._origin}
        write_text(self.path / "run.json", json_line(manifest))
        self.warnings.begin(self.resume_step)
        write_text(self.path / "config.yaml", to_yaml(config))
        if template := config.model.chat_template:
            # For `rl export`, by when the user's file may have been edited.
            write_bytes(self.path / "given_template.jinja", Path(template).read_bytes())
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
        self.warnings.step = step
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
        write_records(samples_file(self.path, kind, step), records)

    def save_checkpoint(self, step: int, write: Callable[[Path], None], *, prune: bool) -> None:
        """Writes nothing if that step is saved already, or is step 0. Older ones go only once this one is whole."""
        if step > self._saved_step:
            sync(self._metrics)
            self.checkpoints.save(step, write)
            self._saved_step, self._saved_at = step, time.monotonic()
        if step and prune:
            self.checkpoints.prune(step, self._trainer.keep_checkpoints, self._best_steps(self.checkpoints.steps()))

    def is_best(self, step: int) -> bool:
        """Whether `trainer.keep_best` wants this step, which has just been validated."""
        return step in self._best_steps([*self.checkpoints.steps(), step])

    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def _best_steps(self, among: Collection[int]) -> list[int]:
        """One for each version of the code, since their scores can't be compared."""
        if not (metric := self._trainer.keep_best):
            return []
        check_metric(history := self.history(), metric)
        found = (best_among(part, metric, among) for part in by_code(history, self._origin["edits"]))
        return [best.step for best in found if best]

    def _last_checkpoint(self) -> int:
        for link in (self.path / name for name in _OUTPUTS if name != "model"):
            if link.is_symlink() and not link.exists():
                raise ConfigError(f"{link} is a link to {link.readlink()}, which doesn't exist.")
        if not (self.path / "run.json").exists():
            if taken := [name for name in _OUTPUTS if _holds_something(self.path / name)]:
                raise ConfigError(f"{self.path} is not a run folder, and its {taken[0]} would be lost. {_ELSEWHERE}.")
            return 0
        self._saved_contents()
        step = self.checkpoints.last_whole()
        if not step and self._has_model():
            raise ConfigError(f"{self.path} holds a trained model, but no checkpoint to resume from. {_ELSEWHERE}.")
        return step

    def _saved_contents(self) -> dict[str, str]:
        try:
            saved = json.loads((self.path / "run.json").read_text())
            version, contents = int(saved["format_version"]), dict(saved["contents"])
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self.path / 'run.json'} is damaged. {_ELSEWHERE}.") from None
        if version > FORMAT_VERSION:
            raise ConfigError(f"{self.path} has format version {version}, which needs a newer rl-trainer.")
        return contents

    def _check_resume(self, config: Config) -> None:
        saved, step = stored_config(self.path), self.resume_step
        identity.inherit(config, saved)
        if differences := identity.differences(saved, self._saved_contents(), config, self._contents):
            raise ConfigError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                f"{_ELSEWHERE}, or resume with the same settings."
            )
        if step > config.trainer.steps:
            raise ConfigError(
                f"trainer.steps is {config.trainer.steps}, but {self.path} is at step {step}. {_ELSEWHERE}."
            )
        self._origin = origin.read_origin(self.path)
        for key, model in origin.models_of(saved).items():
            self._origin["models"].setdefault(key, origin.ModelRecord(path=str(model.path)))
        if (edited := self._edited()) and self._is_finished(config):
            raise ConfigError(
                f"{self.path} holds a finished run that was made with other code: {', '.join(edited)} has changed. "
                f"{_ELSEWHERE} to train with the new code, or raise trainer.steps to go on from step {step} with it."
            )

    def _edited(self) -> list[str]:
        """A file that is imported only now counts through the file that imports it."""
        saved = self._origin["code"]
        changed = [piece.label for name, piece in self._code.items() if saved.get(name) not in (None, piece.checksum)]
        return list(dict.fromkeys(changed))

    def _is_finished(self, config: Config) -> bool:
        trains = config.trainer.mode != "rollout_only"
        if self.resume_step < config.trainer.steps or not trains:
            return self.resume_step == config.trainer.steps
        # The model may be that of a shorter run, so the last validation must be there too.
        validates = any("val/reward" in line for line in self.history())
        return self._has_model() and (self._was_validated(self.resume_step) or not validates)

    def _was_validated(self, step: int) -> bool:
        return any(line["step"] == step and "val/reward" in line for line in self.history())

    def _has_model(self) -> bool:
        return any(self.path.glob("model/*.safetensors"))

    def _update_origin(self) -> None:
        record, step = self._origin, self.resume_step
        first = step + self._was_validated(step)
        edits = [origin.Edit(first_step=min(e["first_step"], first), changed=e["changed"]) for e in record["edits"]]
        if step and (edited := self._edited()):
            edits.append(origin.Edit(first_step=first, changed=edited))
            log.warning(
                "The run goes on after step %d with other code: %s has changed. Scores from before and after are "
                "not ranked against each other.",
                step,
                ", ".join(edited),
            )
        if step and record["versions"] not in ({}, origin.versions()):
            record["earlier_versions"].append({"until_step": step, "versions": record["versions"]})
        record["code"] = {name: piece.checksum for name, piece in self._code.items()}
        record["models"], record["edits"], record["versions"] = self._models, edits if step else [], origin.versions()


def _holds_something(path: Path) -> bool:
    """An empty folder, or a link to one on a larger disk, may have been made for the run."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def samples_file(run: Path, kind: str, step: int) -> Path:
    return run / kind / f"{step_name(step)}.jsonl"
