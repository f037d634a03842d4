"""`rl train` as a real process on a Ray of its own, with ranks that raise or die, and Ctrl-C."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from projects import assert_rewards, reward_model, samples, write_project
from rl_trainer.run.files import read_lines

FAULTY_ENGINE = """
import pathlib
import time

from rl_engines import EngineRegistry, FsdpEngine
from rl_rollout.local.sampler import LocalSampler

step, order_to_stick = LocalSampler._step, pathlib.Path(__file__).with_name("stick")


def step_or_stick(*arguments):
    if order_to_stick.exists():
        order_to_stick.unlink()
        time.sleep(600)
    step(*arguments)


LocalSampler._step = step_or_stick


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
    """Yields the process once it has done a step. None of its descendants may outlive the block."""
    command = [sys.executable, "-m", "rl_trainer", "train", "config.yaml", "trainer.steps=9999", *overrides]
    with psutil.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        family, seen = [], []
        try:
            while not (seen and seen[-1].startswith("step ")):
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


def install_faulty_engine(project):
    (project / "faulty_engine.py").write_text(FAULTY_ENGINE)
    (info := project / "faulty_engine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty-engine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rl_engines.backends]\nfaulty = faulty_engine\n")


def test_a_rank_that_raises_while_its_peer_waits_is_shown(project):
    install_faulty_engine(project)
    with training(project, "actor.devices=2", "actor.backend=faulty") as process:
        message = error_within(10, process)
    assert all(text in message for text in ("rank 1", "forward_backward", 'raise ArithmeticError("only on this rank")'))


def test_a_sampler_that_is_stuck_in_the_actors_process_restarts_the_run(project):
    install_faulty_engine(project)
    settings = ["cluster.executor=ray", "actor.backend=faulty", "rollout.timeout_seconds=8"]
    with training(project, *settings, "trainer.steps=15", "trainer.save_every=1") as process:
        (project / "stick").touch()
        assert "sampler has done nothing for 8 s (rollout.timeout_seconds).\nRestart 1 of 2" in process.stderr.read()
        assert process.wait(30) == 0
    assert [line["step"] for line in read_lines(project / "run" / "metrics.jsonl")] == list(range(16))


def workers_of(process):
    """In the order of their start."""
    children = sorted(process.children(recursive=True), key=psutil.Process.create_time)
    return [child for child in children if re.match(r"ray::\w*Host", child.name()) and child.status() != "zombie"]


def test_ctrl_c_saves_and_after_a_ranks_death_the_resumed_run_finishes_by_itself(project):
    with training(project, "actor.devices=2") as process:
        os.killpg(process.pid, signal.SIGINT)
        assert "the same command resumes" in process.stderr.read()
        assert process.wait(30) == 130
    last = read_lines(project / "run" / "metrics.jsonl")[-1]["step"]
    assert (project / "run" / "checkpoints" / f"step-{last:06d}").is_dir()

    with training(project, "actor.devices=2", f"trainer.steps={last + 10}", "trainer.save_every=1") as process:
        workers_of(process)[-1].kill()
        assert re.search(r"(?s)died.*Restart 1 of 2", process.stderr.read())
        assert process.wait(30) == 0
    assert [line["step"] for line in read_lines(project / "run" / "metrics.jsonl")] == list(range(last + 11))


def test_a_replica_that_is_killed_while_sampling_comes_back_with_the_current_weights(project):
    """The standalone reward model is killed with it."""
    direct = reward_model(project / "critic")
    apart = ["cluster.colocate=false", "reward={functions: [], models: {path: ./critic, devices: 1}}"]
    slow = ["rollout.max_new_tokens=30", "rollout.options.max_sequences=1", "actor.optimizer.lr=1e-2"]
    with training(project, *apart, *slow, "trainer.steps=4") as process:
        # They start after the actor.
        for worker in workers_of(process)[1:]:
            worker.kill()
        said = process.stderr.read()
        assert process.wait(30) == 0, said
    assert all(f"Replica 0 of {name} is down" in said for name in ("rollout", "reward.0"))
    assert "Restart 1" not in said
    assert max(line["rollout/logprob_gap"] for line in read_lines(project / "run" / "metrics.jsonl")[1:]) < 1e-4
    lines = samples(project / "run")
    assert len(lines) == 4 * 8
    assert_rewards(lines, direct)
