import subprocess
import sys

import pytest

from run_fixtures import project, rl, run, snapshot  # noqa: F401


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, and returns its stdout. It must succeed."""

    def start(*arguments):
        result = subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return start
