"""Grades the rows of reasoning-gym's tasks with the library's own scorers."""

import builtins
import functools
import json
import re
import secrets
import time
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_config import RewardConfig
from rl_config.support.reasoning_gym import ENTRY_COLUMN, PREFIX, loads, require_reasoning_gym
from rl_config.support.sandbox import Sandbox, SandboxError, open_sandbox, patience
from rl_reward.graders.marks import marks

# The tasks whose scorers run the answer as Python, and their modules: through `eval`, and through sympy's `parse_expr`.
READ_BY_EVAL = {
    "binary_matrix": "algorithmic.binary_matrix",
    "n_queens": "games.n_queens",
    "spiral_matrix": "algorithmic.spiral_matrix",
    "string_insertion": "algorithmic.string_insertion",
}
READ_BY_SYMPY = {
    "countdown": "games.countdown",
    "intermediate_integration": "algebra.intermediate_integration",
    "polynomial_multiplication": "algebra.polynomial_multiplication",
    "puzzle24": "games.puzzle24",
    "simple_integration": "algebra.simple_integration",
}
SANDBOXED = READ_BY_EVAL | READ_BY_SYMPY
_BUILT_INS = "|".join(vars(builtins).keys() - {"abs", "max", "min", "pow", "round"})
# A text, an attribute or a built-in is what a formula would need to reach its scorer.
_NO_FORMULA = re.compile(rf"""["'_]|\.[\s\\]*[^\W\d]|\b(?:{_BUILT_INS})\b""")


def task_of(data_source: Any) -> str | None:
    """The reasoning-gym task that it names, if any."""
    return str(data_source).removeprefix(PREFIX) if str(data_source).startswith(PREFIX) else None


class GymGrader:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config

    def __call__(self, reply: str, row: Mapping[str, Any], truncated: bool = False) -> float:
        task, settings, entry = _read(row)
        if (answer := _answer(reply, cut=truncated)) is None:
            return 0.0
        if task not in SANDBOXED:
            dataset = _dataset(task, json.dumps(settings))
            try:
                return float(dataset.score_answer(answer, entry))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                return 0.0  # Some scorers raise for an answer that isn't in their format.
        if task in READ_BY_SYMPY and _NO_FORMULA.search(unicodedata.normalize("NFKC", answer)):
            return 0.0
        return self._in_sandbox(task, settings, entry, answer)

    def check(self, row: Mapping[str, Any]) -> None:
        """Raises `ValueError` if the row isn't a task's, or if what grades it is missing here."""
        task, _, _ = _read(row)
        require_reasoning_gym(f"The data_source {PREFIX}{task}")
        if task in SANDBOXED:
            _ = self._sandbox

    @functools.cached_property
    def _sandbox(self) -> tuple[Sandbox, float]:
        """With the seconds that a call may wait for it. Only some tasks need one."""
        config = self._config.sandbox
        seconds = patience(config, "reward.sandbox", self._config.timeout_seconds, "reward.timeout_seconds")
        return open_sandbox(config if config.url else replace(config, site_packages=True), "reward.sandbox"), seconds

    def _in_sandbox(self, task: str, settings: dict[str, Any], entry: dict[str, Any], answer: str) -> float:
        try:
            sandbox, seconds = self._sandbox
        except ValueError as error:  # It worked when the data was checked.
            raise SandboxError(str(error)) from None
        token, script = secrets.token_hex(16), Path(__file__).with_name("gym_scorer.py").read_text()
        job: dict[str, Any] = {"token": token, "module": f"reasoning_gym.{SANDBOXED[task]}", "task": task}
        job |= {"settings": settings, "entry": entry, "answer": answer}
        result = sandbox.run(script, json.dumps(job), deadline=time.monotonic() + seconds)
        reports = re.findall(rf"(?m)^{token} (.*)$", result.stdout)
        if not reports:
            problem = result.stderr.strip()[-300:] or "it ran out of time (reward.sandbox.timeout_seconds)"
            raise SandboxError(f"reasoning-gym's scorer didn't start: {problem}")
        return 0.0 if reports[-1] == "started" else float(reports[-1])


def _answer(reply: str, *, cut: bool) -> str | None:
    """The last `<answer>`, which the library's prompts ask for; or else the last box; or else a whole reply."""
    before, closing, _ = reply.rpartition("</answer>")
    if closing and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    if boxes := [mark.text for mark in marks(reply, cut=cut) if mark.kind == "box"]:
        return boxes[-1]
    return None if cut else reply.strip()


def _read(row: Mapping[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The task, the settings of a data set that scores it, and the entry."""
    try:
        stored = loads(row[ENTRY_COLUMN])
        if (task := task_of(row["data_source"])) and task != "composite":
            # Some tasks make all their entries at once.
            return task, stored["settings"] | {"size": 1}, stored["entry"]
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"this row isn't from a data source such as {PREFIX}chain_sum, so reasoning-gym can't grade it")


@functools.cache
def _dataset(task: str, settings: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(task, **json.loads(settings))
