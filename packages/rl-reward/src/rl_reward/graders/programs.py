"""The grader `code`: runs the reply's program against the row's tests, in a sandbox."""

import json
import re
import secrets
import textwrap
import time
from pathlib import Path
from typing import Any

from rl_config import RewardConfig
from rl_config.support.sandbox import SandboxError, open_sandbox, patience
from rl_reward.graders.code_tests import Case, Statements, UnreadableTests, read_tests

# A fence may follow other text on its line, as in "Here it is: ```python".
_OPENING = re.compile(r"(?:[^`]*?(?=```)|\s*)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*")
_PYTHON = ("", "py", "py3", "python", "python3")


class CodeGrader:
    """Construction raises `ConfigError` if there is no sandbox."""

    def __init__(self, config: RewardConfig) -> None:
        self._patience = patience(config.sandbox, "reward.sandbox", config.timeout_seconds, "reward.timeout_seconds")
        self._sandbox = open_sandbox(config.sandbox, "reward.sandbox")
        self._program_seconds = config.sandbox.timeout_seconds
        self._checker = Path(__file__).with_name("checker.py").read_text()

    def __call__(self, reply: str, tests: Any, truncated: bool = False) -> bool:
        statements, cases = read_tests(tests)
        if (code := last_code_block(reply, cut=truncated)) is None:
            return False
        deadline = time.monotonic() + self._patience
        if statements and not self._passes_statements(code, statements, deadline):
            return False
        return all(self._passes_case(code, case, deadline) for case in cases)

    def _passes_statements(self, code: str, statements: Statements, deadline: float) -> bool:
        token = secrets.token_hex(16)
        job = {"token": token, "code": code, "tests": statements.sources}
        job |= {"names": statements.names, "modules": statements.modules}
        result = self._sandbox.run(self._checker, json.dumps(job), deadline=deadline)
        reports = re.findall(rf"(?m)^{token} (.*)$", result.stdout)
        if "started" not in reports:
            raise SandboxError(f"the tests didn't start: {result.stderr.strip()[-300:] or 'they ran out of time'}")
        if reports[-1].startswith("lacks "):
            module = reports[-1].removeprefix("lacks ")
            raise UnreadableTests(f"they import {module}, which the sandbox lacks (reward.sandbox.site_packages)")
        return reports[-1] == "passed" and not result.exceeded

    def _passes_case(self, code: str, case: Case, deadline: float) -> bool:
        """The expected output never enters the sandbox."""
        # Slow cases that add up must run into the reward's time limit, and not be blamed on the sandbox.
        deadline = max(deadline, time.monotonic() + 1.5 * self._program_seconds)
        result = self._sandbox.run(code, case.input, deadline=deadline)
        return result.exit_code == 0 and _lines(result.stdout) == _lines(case.output)


def last_code_block(reply: str, *, cut: bool = False) -> str | None:
    """The last fenced block that is marked as Python or not at all. One left open counts, unless it was `cut`."""
    found, opening, lines = None, None, list[str]()
    for line in reply.replace("\r\n", "\n").split("\n"):
        if opening is None:
            opening, lines = _OPENING.fullmatch(line), []
        elif line.strip().startswith(opening["fence"]) and not line.strip().strip(opening["fence"][0]):
            if opening["language"].lower() in _PYTHON:
                found = lines
            opening = None
        else:
            lines.append(line)
    if opening and opening["language"].lower() in _PYTHON and any(map(str.strip, lines)):
        found = None if cut else lines
    return None if found is None else textwrap.dedent("\n".join(found)) + "\n"


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
