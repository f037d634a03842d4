"""One HTML page about one run or several. It needs nothing but the run folders, and then nothing but a browser."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from rl_config import ConfigError
from rl_trainer.display import say
from rl_trainer.report.contents import Json, describe_runs
from rl_trainer.run.files import json_line, write_text

log = logging.getLogger(__name__)

_NAME = "report.html"
_MARK = b'<meta name="generator" content="rl report">'


def write_report(runs: Sequence[Path], output: Path | None = None) -> tuple[Path, list[Json]]:
    """Returns the file, and what it shows of each run. It replaces an earlier report, and nothing else."""
    runs = list(dict.fromkeys(run.resolve() for run in runs))
    for run in runs:
        if not (run / "run.json").is_file():
            inside = next(run.glob("*/run.json"), None)
            raise ConfigError(f"{run} is not a run folder" + (f", but {inside.parent} is." if inside else "."))
    output = (output or (runs[0] / _NAME if len(runs) == 1 else Path(_NAME))).resolve()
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


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(512)
