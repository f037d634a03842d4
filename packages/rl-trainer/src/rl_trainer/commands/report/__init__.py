"""One HTML page about one run or several. It needs nothing but the run folders, and then nothing but a browser."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from rl_config import ConfigError
from rl_trainer.commands.report.contents import Json, describe_runs
from rl_trainer.run.display import say
from rl_trainer.run.files import json_line, write_text

log = logging.getLogger(__name__)

_NAME = "report.html"
_MARK = b'<meta name="generator" content="rl report">'


def write_report(runs: Sequence[Path], output: Path | None = None) -> tuple[Path, list[Json]]:
    """Returns the file, and what it shows of each run. It replaces an earlier report, and nothing else."""
    given = list(dict.fromkeys(run.resolve() for run in runs))
    runs = _runs_among(given)
    output = (output or (runs[0] / _NAME if len(given) == 1 else Path(_NAME))).resolve()
    # The JSON is ASCII, and without a `<` no text in it can end its script element.
    contents = json_line(described := describe_runs(runs)).replace("<", "\\u003c")
    page = (files(__name__) / "page.html").read_text("utf-8").replace("/*RUNS*/", contents)
    try:
        if output.exists() and not _is_report(output):
            raise ConfigError(f"{output} exists, and is not a report. Name another file with `rl report --output`.")
        write_text(output, page)
    except OSError as error:
        raise ConfigError(f"Can't write to {output}: {error.strerror}.") from None
    return output, described


@contextlib.contextmanager
def report_afterwards(run: Path) -> Iterator[None]:
    """However the run ends."""
    try:
        yield
    finally:
        try:
            say(f"Report: {write_report([run])[0]}")
        except Exception as error:
            log.warning("The run's report was not written. %s", error)


def _runs_among(paths: Sequence[Path]) -> list[Path]:
    """A sweep's `runs/*` also names its logs, and the folders of runs that haven't begun."""
    runs = [path for path in paths if (path / "run.json").is_file()]
    others = [path for path in paths if path not in runs]
    if refused := [path for path in others if not (runs and path.exists())]:
        inside = next(refused[0].glob("*/run.json"), None)
        raise ConfigError(f"{refused[0]} is not a run folder" + (f", but {inside.parent} is." if inside else "."))
    if others:
        log.warning("Left out, since they are not run folders: %s", ", ".join(path.name for path in others))
    return runs


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(512)
