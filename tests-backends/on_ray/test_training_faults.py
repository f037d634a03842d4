"""`rl train` as a real process on a Ray of its own, with ranks that raise or die, and Ctrl-C."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from projects import write_project
from rl_trainer.run.files import read_lines

FAULTY_ENGINE = """
import sys

from rl_engines import EngineRegistry, FsdpEngine


@EngineRegistry.register("language_model", "faulty", "cpu")
class Faulty(FsdpEngine):
    updates = 0

    def forward_backward(self, *arguments, **options):
        self.updates += 1
        if self.updates == 3 and self.data_parallel.rank == 1:
            raise ArithmeticError("only on this rank")
        return super().forward_backward(*arguments, **options)
"""


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


@contextlib.contextmanager
def training(project, *overrides):
    """Yields the process once it has done two steps. None of its descendants may outlive the block."""
    command = [sys.executable, "-m", "rl_trainer", "train", "config.yaml", "trainer.steps=9999", *overrides]
    with psutil.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        family, seen = [], []
        try:
            while not (seen and seen[-1].startswith("step 2/")):
                seen.append(process.stderr.readline())
                assert seen[-1], "".join(seen)
                with contextlib.suppress(psutil.NoSuchProcess):
                    family += process.children(recursive=True)
            yield process
            _, alive = psutil.wait_procs(set(family), timeout=10)
            assert [member.cmdline() for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
        finally:
            for member in [process, *family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def error_within(seconds, process):
    """All that the process writes from its error message on. It must then exit with 1."""
    began = time.monotonic()
    first = next(line for line in process.stderr if line.startswith("error: "))
    assert time.monotonic() - began < seconds
    message = first + process.stderr.read()
    assert process.wait(30) == 1
    return message


def test_a_rank_that_raises_while_its_peer_waits_is_shown(project):
    (project / "faulty_engine.py").write_text(FAULTY_ENGINE)
    (info := project / "faulty_engine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty-engine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rl_engines.backends]\nfaulty = faulty_engine\n")
    with training(project, "actor.devices=2", "actor.backend=faulty") as process:
        message = error_within(10, process)
    assert all(text in message for text in ("rank 1", "forward_backward", 'raise ArithmeticError("only on this rank")'))


@pytest.mark.parametrize("overrides", ["actor.devices=2", "cluster.colocate=false"])
def test_a_killed_worker_ends_the_run(project, overrides):
    with training(project, overrides) as process:
        workers = [child for child in process.children(recursive=True) if child.name().startswith("ray::")]
        max(workers, key=lambda worker: worker.memory_info().rss).kill()
        assert "died" in error_within(10, process)


def test_ctrl_c_saves_and_leaves_no_process(project):
    with training(project, "actor.devices=2") as process:
        os.killpg(process.pid, signal.SIGINT)
        assert "the same command resumes" in process.stderr.read()
        assert process.wait(30) == 130
    last = read_lines(project / "run" / "metrics.jsonl")[-1]["step"]
    assert (project / "run" / "checkpoints" / f"step-{last:06d}").is_dir()
