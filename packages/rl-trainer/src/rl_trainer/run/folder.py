"""Opens a run folder, new or to be resumed, and writes to it."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from rl_config import Config, ConfigError, load_stored, to_yaml, with_values
from rl_trainer.run import identity, origin
from rl_trainer.run.best import best_among, by_code, check_metric
from rl_trainer.run.checkpoints import Checkpoints, Checksums, run_of
from rl_trainer.run.code import Piece
from rl_trainer.run.files import (
    has_validation,
    json_line,
    read_lines,
    step_name,
    sync,
    trained_lines,
    write_bytes,
    write_records,
    write_text,
)
from rl_trainer.run.logs import WARNINGS, Warnings
from rl_trainer.run.starting_point import Parent, StartingPoint, at_checkpoint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_OUTPUTS = ("config.yaml", "metrics.jsonl", WARNINGS, "samples", "validation", "batches", "checkpoints", "model")
_ELSEWHERE = "Choose another trainer.output_dir"


@contextlib.contextmanager
def open_run(
    config: Config, contents: Mapping[str, str], code: Mapping[str, Piece], warnings: Warnings
) -> Iterator["RunFolder"]:
    """Holds the folder against other runs, and refuses one that this run can't continue. It changes nothing there."""
    path = Path(str(config.trainer.output_dir))
    # A run that has a checkpoint of its own needs its parent no more.
    parent = Parent(config) if _needs_parent(path, config) else None
    created, lock = not path.exists(), filelock.FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"trainer.output_dir: another run is using {path}.") from None
    except OSError as error:
        raise ConfigError(f"trainer.output_dir: can't write to {path}: {error.strerror}.") from None
    try:
        with contextlib.ExitStack() as holds:
            yield RunFolder(path, config, contents, code, warnings, parent, holds)
    finally:
        lock.release()
        if created and {entry.name for entry in path.glob("*")} <= {".lock"}:
            (path / ".lock").unlink(missing_ok=True)
            path.rmdir()


def _needs_parent(path: Path, config: Config) -> bool:
    source = config.trainer.resume_from
    if not source:
        return False
    if not (Checkpoints(path / "checkpoints").steps() and (path / "config.yaml").is_file()):
        return True
    began = origin.read_origin(path).get("parent")
    named = run_of(Path(source))
    if began and (source == stored_config(path).trainer.resume_from or not Path(began["run"]).exists()):
        return False
    if began and named and named[0] == Path(began["run"]) and named[1] in (None, began["step"]):
        return False
    raise ConfigError(f"{path} holds a run that didn't begin at trainer.resume_from={source}. {_ELSEWHERE}.")


def stored_config(run: Path) -> Config:
    """A run's settings, with each secret as `${...}` text."""
    return load_stored(run / "config.yaml")


class RunFolder:
    """An open run folder.

    Attributes:
        config: The settings, with those that a resume inherits.
        resume_step: The step of its last whole checkpoint, or 0.
        start: Where the run starts: there, or else at its beginning.
        saved_step: The last step that has a checkpoint to go on from.
    """

    def __init__(
        self,
        path: Path,
        config: Config,
        contents: Mapping[str, str],
        code: Mapping[str, Piece],
        warnings: Warnings,
        parent: Parent | None,
        holds: contextlib.ExitStack,
    ) -> None:
        self.path, self.checkpoints, self.warnings = path, Checkpoints(path / "checkpoints"), warnings
        self._contents, self._code, self._metrics = contents, code, path / "metrics.jsonl"
        self.config, self._parent, self._holds = config, parent, holds
        self._beginning = holds.enter_context(parent.held(contents, None)) if parent else StartingPoint()
        self._beginning_is_checked = False
        if parent and not config.model.revision:
            self.config = with_values(config, {"model.revision": parent.revision})
        self._models: dict[str, origin.ModelRecord] = {}
        self.find_start()

    @property
    def first_step(self) -> int:
        """The step before the run's first: 0, or its parent's."""
        return self._origin["parent"]["step"] if "parent" in self._origin else 0

    def find_start(self, checksums: Checksums | None = None) -> None:
        """Finds the step to go on after, and refuses a run that this one can't continue.

        Only the ranks read a checkpoint's tensors. So once they run, it is called again with their `checksums`, and
        may then find an earlier step.
        """
        self.resume_step = self._last_checkpoint(checksums)
        if self._parent and checksums and not self._beginning_is_checked:
            self._beginning = self._holds.enter_context(self._parent.held(self._contents, checksums))
            self._beginning_is_checked = True
        self.last_line: dict[str, Any] = {}
        self._origin = origin.Origin(models={}, code={}, edits=[], versions={}, earlier_versions=[])
        # A run that failed before its first step has nothing to protect, and its settings may be what failed.
        if self.resume_step or trained_lines(self.history()):
            self._check_resume()
        self.start = at_checkpoint(self.path, self.resume_step) if self.resume_step else self._beginning
        if self._parent:
            self._origin["parent"] = origin.Branching(run=str(self._parent.run), step=self._beginning.step)
        self.saved_step, self._saved_at = self.start.step, time.monotonic()
        self._validated_step: int | None = None

    def check_models(self, config: Config) -> None:
        """Refuses other models than the run began with. It reads them whole, and so comes after the cheap checks."""
        self._models = origin.record_models(config)
        origin.check_models(self.path, self._origin["models"], self._models)
        if self._parent and self._beginning.checkpoint:
            self._parent.check_weights(self._beginning.checkpoint, self._models)

    def begin(self, config: Config) -> None:
        """Records the settings, and forgets the steps after the checkpoint, which are about to be done again."""
        self._update_origin()
        manifest = {"format_version": FORMAT_VERSION, "contents": self._contents, "origin": self._origin}
        write_text(self.path / "run.json", json_line(manifest))
        self.warnings.begin(self.resume_step)
        self.warnings.step = self.start.step
        write_text(self.path / "config.yaml", to_yaml(config))
        if template := config.model.chat_template:
            # For `rl export`, by when the user's file may have been edited.
            write_bytes(self.path / "given_template.jinja", Path(template).read_bytes())
        kept = self.history_to_start()
        write_text(self._metrics, "".join(map(json_line, kept)))
        self.last_line = kept[-1] if kept else {}
        if has_validation(self.last_line) and self.last_line["step"] == self.resume_step:
            self._validated_step = self.resume_step
        patterns = ("samples/step-*.jsonl", "validation/step-*.jsonl", "batches/step-*.safetensors")
        for file in [file for pattern in patterns for file in self.path.glob(pattern)]:
            number = file.stem.removeprefix("step-")
            if number.isdigit() and (int(number) > self.resume_step or not self.resume_step):
                file.unlink()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Starts the step's line of `metrics.jsonl`, or adds to it."""
        self.warnings.step = step
        if self.last_line.get("step") == step:
            earlier = self._metrics.read_text().splitlines(keepends=True)[:-1]
            self.last_line |= metrics
            write_text(self._metrics, "".join(earlier) + json_line(self.last_line))
        else:
            self.last_line = {"step": step, **metrics}
            with self._metrics.open("a") as file:
                file.write(json_line(self.last_line))

    def history(self) -> list[dict[str, Any]]:
        try:
            return read_lines(self._metrics)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{self._metrics} has a line that is not JSON: {error.doc[:80]!r}. Remove it.") from None

    def history_to_start(self) -> list[dict[str, Any]]:
        """The lines of the steps that won't be done again."""
        return [line for line in self.history() if self.resume_step and line["step"] <= self.resume_step]

    def log_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log(step, metrics)
        self._validated_step = step

    def has_validation(self, step: int) -> bool:
        return self._validated_step == step

    def write_samples(self, kind: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        write_records(samples_file(self.path, kind, step), records)

    def save_checkpoint(self, step: int, write: Callable[[Path], None], checksums: Checksums, *, prune: bool) -> None:
        """Writes nothing if that step is saved already, or is step 0. Older ones go only once this one is whole."""
        if step > self.saved_step:
            sync(self._metrics)
            self.checkpoints.save(step, write, checksums)
            self.saved_step, self._saved_at = step, time.monotonic()
        if step and prune:
            self.checkpoints.prune(
                step, self.config.trainer.keep_checkpoints, self._best_steps(self.checkpoints.steps())
            )

    def is_best(self, step: int) -> bool:
        """Whether `trainer.keep_best` wants this step, which has just been validated."""
        return step in self._best_steps([*self.checkpoints.steps(), step])

    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def _best_steps(self, among: Collection[int]) -> list[int]:
        """One for each version of the code, since their scores can't be compared."""
        if not (metric := self.config.trainer.keep_best):
            return []
        check_metric(history := self.history(), metric)
        found = (best_among(part, metric, among) for part in by_code(history, self._origin["edits"]))
        return [best.step for best in found if best]

    def _last_checkpoint(self, checksums: Checksums | None) -> int:
        for link in (self.path / name for name in _OUTPUTS if name != "model"):
            if link.is_symlink() and not link.exists():
                raise ConfigError(f"{link} is a link to {link.readlink()}, which doesn't exist.")
        if not (self.path / "run.json").exists():
            if taken := [name for name in _OUTPUTS if _holds_something(self.path / name)]:
                raise ConfigError(f"{self.path} is not a run folder, and its {taken[0]} would be lost. {_ELSEWHERE}.")
            return 0
        self._saved_contents()
        step = self.checkpoints.last_whole(checksums)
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

    def _check_resume(self) -> None:
        saved, step = stored_config(self.path), self.resume_step
        if saved.trainer.resume_from and not step and not self._parent:
            raise ConfigError(
                f"{self.path} has no checkpoint of its own yet, so it needs "
                f"trainer.resume_from={saved.trainer.resume_from} again."
            )
        self.config = config = identity.inherited(self.config, saved)
        if differences := identity.differences(saved, self._saved_contents(), config, self._contents):
            branch = f" To go on from its checkpoint under the new ones, add trainer.resume_from={self.path} there."
            raise ConfigError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                f"Resume with the same settings, or choose another trainer.output_dir.{branch if step else ''}"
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
        validates = any(map(has_validation, self.history()))
        return self._has_model() and (self._was_validated(self.resume_step) or not validates)

    def _was_validated(self, step: int) -> bool:
        return any(line["step"] == step and has_validation(line) for line in self.history())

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
