"""Whole programs that start a Ray of their own: what they contact, what they print and what they leave behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import ray  # noqa: F401

pytestmark = pytest.mark.timeout(180)

PROGRAM = """
import os, signal, sys, time
import ray, torch
from beside import FACTOR
from rl_controller import DataProto, Dispatch, Worker, register
from rl_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

signals = []
if "handle" in sys.argv:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: signals.append(number) or print("handled", flush=True))

pool = RayResourcePool(process_on_nodes=[1, 1] if "handle" in sys.argv else [1])

@ray.remote
class MyWorker(Worker):
    def __init__(self):
        super().__init__()
        torch.distributed.init_process_group("gloo")

    @register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO)
    def train_step(self, data):
        print("home is", os.environ["HOME"])
        print("a warning", file=sys.stderr)
        return data.with_columns(x=data["x"] * FACTOR)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def wait(self):
        while not os.path.exists("go"):
            time.sleep(0.05)

group = RayWorkerGroup(resource_pool=pool, ray_cls_with_init=RayClassWithInitArgs(cls=MyWorker))
print("ready", flush=True)
group.wait()
print(group.train_step(DataProto.from_dict({"x": torch.arange(5)}))["x"].tolist(), len(signals))
raise ValueError("the driver's own mistake")
"""


class Program:
    """A Python process in a process group of its own. All that it starts carries a mark in its environment."""

    def __init__(self, folder, *arguments):
        self.folder, self.home, self.mark = folder, folder / "home", uuid.uuid4().hex
        self.home.mkdir()
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": str(self.home), "PROGRAM_MARK": self.mark, "CUDA_VISIBLE_DEVICES": ""}
        self.seen = set()
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            command = [sys.executable, *arguments]
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=err, process_group=0)

    def read(self, stream):
        return (self.folder / stream).read_text()

    def family(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PROGRAM_MARK") == self.mark:
                    self.seen |= {process, *process.children(recursive=True)}
        alive = []
        for process in self.seen:
            with contextlib.suppress(psutil.Error):
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return alive

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.read("err"), self.family())
            time.sleep(0.1)

    def ready(self):
        assert self.process.poll() is None, self.read("err")
        return "ready" in self.read("out")


@pytest.fixture
def start(tmp_path):
    programs = []

    def start(*arguments):
        folder = tmp_path / str(len(programs))
        (folder / "code").mkdir(parents=True)
        (folder / "code/beside.py").write_text("FACTOR = 3")
        (folder / "code/main.py").write_text(PROGRAM)
        programs.append(Program(folder, *arguments))
        return programs[-1]

    yield start
    for program in programs:
        for process in program.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        program.process.wait()


def test_a_private_ray_is_quiet_on_loopback_and_outlives_signals_that_the_driver_handles(start):
    program, addresses = start("code/main.py", "handle"), set()

    def observe():
        for process in program.family():
            with contextlib.suppress(psutil.Error):
                addresses.update(
                    end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end
                )
        return program.ready()

    program.until(observe)
    observe()
    assert addresses
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in map(ip_address, addresses)), addresses
    commands = {process: " ".join(process.cmdline()) for process in program.family()}
    # That server is what asks the metadata services and sends the usage report.
    assert not [command for command in commands.values() if "dashboard.py" in command or "ray::IDLE" in command]
    (server,) = [process.environ() for process, command in commands.items() if "/gcs_server " in command]
    assert Path(server["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"

    for count, number in enumerate([signal.SIGINT, signal.SIGTERM], 1):
        os.killpg(program.process.pid, number)
        program.until(lambda count=count: program.read("out").count("handled") == count, 10)
    (program.folder / "go").touch()
    assert program.process.wait(30) == 1
    assert program.family() == []
    homes = [f"[MyWorker {rank}] home is {program.home}" for rank in range(2)]
    assert sorted(program.read("out").splitlines()) == ["[0, 3, 6, 9, 12] 2", *homes, "handled", "handled", "ready"]
    errors = [line for line in program.read("err").splitlines() if not line.startswith((" ", "Traceback"))]
    assert sorted(errors) == [
        "This machine has no GPU, so the 2 workers of [1, 1] run on its CPUs.",
        "ValueError: the driver's own mistake",
        "[MyWorker 0] a warning",
        "[MyWorker 1] a warning",
    ]
    assert list(program.home.iterdir()) == []
    assert not Path(server["RAY_TMPDIR"]).exists()


def test_a_signal_that_ends_the_driver_leaves_no_process(start):
    ways = [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)]
    programs = [start("code/main.py") for _ in ways]
    for program, (send, number) in zip(programs, ways, strict=True):
        program.until(program.ready)
        assert len(program.family()) > 4
        send(program.process.pid, number)
    for program in programs:
        assert program.process.wait(15) != 0
        program.until(lambda program=program: not program.family(), 10)


SESSIONS = """
import sys, psutil, ray
from rl_config import ConfigError
from rl_controller.ray import RayResourcePool, start_ray

for address in sys.argv[1:]:
    try:
        start_ray(address)
    except ConfigError as error:
        assert address in str(error), error
        print("refused")
with start_ray() as session:
    with start_ray() as inner:
        assert inner.own and session.nodes[0].cpus >= 8
    try:
        RayResourcePool([100_000]).get_placement_groups()
    except ConfigError as error:
        print("too many")
    assert ray.is_initialized()
assert not ray.is_initialized() and not psutil.Process().children()
start_ray()
ray.shutdown()
assert not psutil.Process().children()
"""


def test_sessions_end_what_they_start_and_the_example_learns(start):
    example = start(Path(__file__).parents[2] / "examples/controller/data_parallel.py")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sessions = start("-c", SESSIONS, f"127.0.0.1:{closed.getsockname()[1]}", "no-port", "ray://127.0.0.1:1")
        assert sessions.process.wait(120) == 0, sessions.read("err")
    assert sessions.read("out").splitlines() == ["refused"] * 3 + ["too many"]
    assert (example.process.wait(120), example.read("err")) == (0, "")
    assert example.read("out").splitlines()[-1] == "weights: 1.00 -2.00 3.00"
    assert example.family() == []
