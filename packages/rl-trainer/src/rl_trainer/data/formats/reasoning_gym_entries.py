"""A script that reads `[task, settings]` as JSON, and prints that reasoning-gym task's entries, one on each line."""

import contextlib
import dataclasses
import difflib
import json
import random
import sys
from collections.abc import Iterator
from typing import Any

from rl_config.support.reasoning_gym import dumps


def entries(task: str, settings: dict[str, Any]) -> Iterator[str]:
    import numpy
    from reasoning_gym.factory import DATASETS, create_dataset

    # `composite` only mixes the others, and would hide from the grader which of them evaluate an answer.
    if task not in (tasks := sorted(DATASETS.keys() - {"composite"})):
        nearest = difflib.get_close_matches(task, tasks, cutoff=0)
        sys.exit(f"there is no task `{task}`. The nearest are: {', '.join(nearest)}.")
    names = [field.name for field in dataclasses.fields(DATASETS[task][1])]
    if unknown := sorted(settings.keys() - names):
        sys.exit(f"`{task}` has no setting `{unknown[0]}`. Its settings are: {', '.join(names)}.")
    random.seed(settings["seed"])
    numpy.random.seed(settings["seed"])
    for entry in create_dataset(task, **settings):
        yield dumps(entry)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        lines = list(entries(*json.load(sys.stdin)))
    print(*lines, sep="\n")
