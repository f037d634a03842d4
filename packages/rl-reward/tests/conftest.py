import asyncio
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from rl_config import RewardConfig, RewardFunctionConfig
from rl_reward import RewardLoop, Sample


@pytest.fixture
def make_loop():
    """Builds a loop from names, `{name, weight, kwargs}` dicts and callables, and closes it after the test."""
    with ExitStack() as stack:

        def make(*functions, timeout=20, workers=1, **settings):
            entries = [{"name": f} if isinstance(f, str) else f for f in functions]
            named = [RewardFunctionConfig(**entry) for entry in entries if isinstance(entry, dict)]
            config = RewardConfig(functions=named, timeout_seconds=timeout, workers=workers, **settings)
            return stack.enter_context(RewardLoop(config, [e for e in entries if not isinstance(e, dict)]))

        yield make


@pytest.fixture
def score():
    """Scores samples, or bare completions."""

    def run(loop, *samples, **progress):
        samples = [Sample(prompt="Q", completion=s) if isinstance(s, str) else s for s in samples]
        return asyncio.run(loop.score(samples, **progress))

    return run


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 15
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture
def is_gone():
    def check(pid):
        try:
            return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    return check
