"""The built-in sandbox. Every flood here is bounded, so that it would do no harm even without its limit."""

import os
import signal
import site
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from rl_config import ConfigError, SandboxConfig
from rl_config.support.sandbox import Result, SandboxError, open_sandbox

SECOND_LONG_CHILDREN = """
import os, time
started = 0
try:
    while started < 30:
        if not os.fork():
            time.sleep(1)
            os._exit(0)
        started += 1
except BlockingIOError:
    time.sleep(0.3)
print(started)
"""


def run(code, stdin="", **settings):
    return open_sandbox(SandboxConfig(**{"timeout_seconds": 20} | settings)).run(code, stdin)


def processes_with(mark):
    """Those whose command line holds a mark that the test made up."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def sleeper():
    """A mark, and a program that leaves a process with that mark behind, in a session of its own."""
    mark = f"30.{uuid.uuid4().int}"
    return mark, f"import subprocess; subprocess.Popen(['sleep', '30' + {mark[2:]!r}], start_new_session=True)\n"


def test_a_program_runs_as_a_script_does():
    text = "é\n" * 200_000
    assert run("import sys; print(__name__, sys.stdin.read(), end=''); exit(3)", text) == Result(
        f"__main__ {text}", "", 3
    )
    assert run("print('it reads nothing')", text).exit_code == 0
    failed = run("def divide():\n    return 1 / 0\n\ndivide()")
    assert failed.exit_code == 1
    assert failed.stderr.count("File ") == 2
    assert "return 1 / 0" in failed.stderr
    pool = "import multiprocessing, sqlite3\nwith multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1]))"
    assert run(pool) == Result("[1]\n", "", 0)


def test_an_endless_loop_is_stopped_with_all_that_it_started():
    mark, start = sleeper()
    result = run(f"{start}import time\nprint('a', flush=True)\nwhile time.process_time() < 30: pass", timeout_seconds=1)
    assert result == Result("a\n", "", None, "time")
    assert not processes_with(mark)


def test_no_process_outlives_a_program_that_ends():
    mark, start = sleeper()
    assert run(start) == Result("", "", 0)
    assert not processes_with(mark)


def test_no_process_outlives_a_killed_owner():
    mark, start = sleeper()
    owner = (
        "import sys; from rl_config import SandboxConfig; from rl_config.support import sandbox\n"
        "sandbox.open_sandbox(SandboxConfig(timeout_seconds=30)).run(sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", owner, f"{start}import time; time.sleep(30)"]) as process:
        eventually(lambda: processes_with(mark))
        process.kill()
    eventually(lambda: not processes_with(mark))


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_flood_of_output_is_stopped(stream):
    result = run(f"import sys\nfor _ in range(20_000): print('x' * 999, file=sys.{stream})", output_mib=0.25)
    assert (result.exceeded, result.exit_code, len(getattr(result, stream))) == ("output", None, 1 << 18)


def test_a_flood_of_processes_or_threads_is_refused_and_costs_other_programs_none():
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: run(SECOND_LONG_CHILDREN, processes=5), range(3)))
    assert [result.stdout for result in results] == ["4\n"] * 3
    flood = "import threading, time\nfor _ in range(30): threading.Thread(target=time.sleep, args=[0.5]).start()"
    assert "can't start new thread" in run(flood).stderr


def test_memory_and_disk_are_limited():
    assert run("bytearray(200 << 20)", memory_mib=100).stderr.endswith("MemoryError\n")
    assert run("bytearray(50 << 20)", memory_mib=100).exit_code == 0
    write = "for n in range({}): open(f'{}/{{n}}', 'wb').write(bytes(1 << 20))"
    assert run(write.format(3, "."), disk_mib=4).exit_code == 0
    for folder in ("/tmp", "/dev/shm"):
        assert "No space left" in run(write.format(20, folder), disk_mib=4).stderr
    for folder in ("/", "/dev", "/usr/lib", Path(os.__file__).resolve().parent):
        assert "Read-only file system" in run(f"import os; os.mkdir('{folder}/{uuid.uuid4()}')").stderr


def test_the_users_files_variables_and_processes_are_out_of_reach(tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("sesame")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RL_TEST_KEY", "sesame")
    for path in (secret, secret.name, __file__, f"/proc/{os.getpid()}/environ"):
        assert "FileNotFoundError" in run(f"print(open('{path}').read())").stderr
    variables = run("import os; print(os.environ)").stdout
    assert "HOME" in variables
    assert "sesame" not in variables
    assert "ProcessLookupError" in run(f"import os; os.kill({os.getpid()}, 0)").stderr
    descriptors = "import os\nfor n in range(3, 256):\n  try: print(n, os.fstat(n))\n  except OSError: pass"
    assert run(descriptors) == Result("", "", 0)


def test_programs_share_no_files():
    sandbox = open_sandbox(SandboxConfig(timeout_seconds=20))
    assert sandbox.run("open('note', 'w')").exit_code == 0
    assert "FileNotFoundError" in sandbox.run("open('note')").stderr


@pytest.mark.parametrize(
    ("family", "address"), [("AF_INET", ("127.0.0.1", 0)), ("AF_UNIX", f"\0{uuid.uuid4()}")], ids=["tcp", "unix"]
)
def test_a_server_on_this_machine_is_out_of_reach(family, address):
    with socket.socket(getattr(socket, family)) as server:
        server.bind(address)
        server.listen()
        server.setblocking(False)
        connect = f"import socket; socket.socket(socket.{family}).connect({server.getsockname()!r})"
        assert run(connect).exit_code == 1
        with pytest.raises(BlockingIOError):
            server.accept()
        # The same code does reach it from outside.
        subprocess.run([sys.executable, "-S", "-c", connect], check=True)
        server.accept()[0].close()


@pytest.mark.parametrize(
    "call",
    [
        "os.setuid(0)",
        "os.unshare(os.CLONE_NEWUSER)",
        "resource.setrlimit(resource.RLIMIT_NPROC, (100, 100))",
        "check(libc.memfd_create(b'a', 0))",
        "check(libc.shmget(0, 4096, 0o600))",
        "check(libc.ptrace(0, 0, 0, 0))",
    ],
)
def test_a_program_cannot_lift_its_limits(call):
    setup = "import ctypes, os, resource\nlibc = ctypes.CDLL(None)\ncheck = lambda result: result >= 0 or os.stat('')\n"
    assert run(f"{setup}try: {call}\nexcept (OSError, ValueError): print('refused')").stdout == "refused\n"


def test_installed_packages_can_be_imported_only_if_asked_for():
    assert "ModuleNotFoundError" in run("import yaml").stderr
    assert run("import yaml; print(yaml.safe_load('[1]'))", site_packages=True).stdout == "[1]\n"
    folders = [*site.getsitepackages(), *site.getsitepackages([sys.base_prefix])]
    assert (
        run(f"import glob; print([glob.glob(folder + '/*') for folder in {folders}] == {[[]] * len(folders)})").stdout
        == "True\n"
    )


def test_a_sandbox_that_is_ended_from_outside_is_no_fault_of_the_programs():
    mark, start = sleeper()
    sandbox = open_sandbox(SandboxConfig(timeout_seconds=30))
    assert sandbox.run("import os; os.kill(os.getpid(), 9)").exit_code == 128 + 9
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sandbox.run, f"{start}import time; time.sleep(30)")
        eventually(lambda: processes_with(mark))
        thread = threads._threads.copy().pop()
        os.kill(int(Path(f"/proc/self/task/{thread.native_id}/children").read_text()), signal.SIGTERM)
        with pytest.raises(SandboxError, match="signal 15"):
            running.result()


def test_without_a_working_bubblewrap_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"isn't on the PATH.*apt install bubblewrap.*reward\.sandbox\.url"):
        open_sandbox(SandboxConfig(), "reward.sandbox")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match=r"No permissions.*allows user namespaces"):
        open_sandbox(SandboxConfig())


if os.getuid() == 0:

    def test_all_of_this_holds_for_an_ordinary_user():
        """Root takes another path through the code. The user gets to see Python and the checkout, wherever they are."""
        needed = [Path(folder).resolve() for folder in (sys.base_prefix, sys.prefix, Path(__file__).parents[3])]
        needed.append(Path(os.readlink(sys.executable)).parents[1] if os.path.islink(sys.executable) else needed[0])
        closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
        command = ["bwrap", "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp", "--die-with-parent"]
        for folder in sorted(closed):
            command += ["--tmpfs", folder]
        for path in filter(Path.is_absolute, needed):
            command += ["--dir", path.parent, "--ro-bind", path, path]
        command += ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--inh-caps=-all", sys.executable]
        command += ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", __file__]
        variables = os.environ | {"HOME": "/tmp", "TMPDIR": "/tmp", "USER": "someone", "LOGNAME": "someone"}
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert done.returncode == 0, done.stdout + done.stderr
