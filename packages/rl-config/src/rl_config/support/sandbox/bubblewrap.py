"""A sandbox on this machine, made of Linux's namespaces by bubblewrap. Each program gets a new one."""

import json
import math
import os
import platform
import selectors
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import Literal

from rl_config.errors import ConfigError
from rl_config.sections.sandbox import SandboxConfig
from rl_config.support.sandbox.base import MIB, Result, SandboxError
from rl_config.support.sandbox.mounts import interpreter, mount_options, package_folders
from rl_config.support.sandbox.seccomp import MACHINES, seccomp_filter

_NOBODY = 65534
_START_SECONDS = 30.0
_ISOLATION = "--unshare-user --unshare-all --hostname sandbox --new-session --die-with-parent --cap-drop ALL".split()
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    # So that a program that depends on the order of a set scores the same each time.
    "PYTHONHASHSEED": "0",
    # Each thread counts as a process, and each arena takes 64 MiB of address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
# It is run with a limit of two processes, and so must be able to start exactly one.
_TRIAL = """
import os
for _ in range(2):
    try:
        if not os.fork():
            os._exit(0)
        print("started", flush=True)
    except BlockingIOError:
        print("refused", flush=True)
"""


class Bubblewrap:
    """Construction raises `ConfigError` unless a trial program shows that it works here."""

    def __init__(self, config: SandboxConfig, key: str) -> None:
        def unavailable(problem: str, advice: str) -> ConfigError:
            return ConfigError(
                f"Code that a model wrote runs only in a sandbox, and {problem}. {advice}"
                f"To use a SandboxFusion service instead, set {key}.url."
            )

        if sys.platform != "linux" or platform.machine() not in MACHINES:
            raise unavailable(f"the built-in one needs Linux on {' or '.join(MACHINES)}", "")
        install = "bubblewrap 0.7 or newer (`apt install bubblewrap`, or without root `conda install bubblewrap`)"
        if not (program := shutil.which("bwrap")):
            raise unavailable("`bwrap` isn't on the PATH", f"Install {install}. ")
        self._config, self._is_root = config, _is_root()
        self._packages = package_folders() if config.site_packages else []
        self._command = [program, *_ISOLATION, *mount_options(config.disk_mib * MIB, self._packages)]
        self._filter = seccomp_filter(platform.machine())
        self._launcher = Path(__file__).with_name("launcher.py").read_text()
        try:
            trial = self._run(_TRIAL, "", math.inf, _START_SECONDS, processes=2)
        except SandboxError as error:
            advice = f"It takes {install}, and a system or container that allows user namespaces. "
            raise unavailable(str(error).rstrip("."), advice) from None
        if trial.stdout.split() != ["started", "refused"]:
            raise unavailable("this system can't limit a sandbox's processes", "That takes Linux 5.14 or newer. ")

    def run(self, code: str, stdin: str = "", *, deadline: float = math.inf) -> Result:
        return self._run(code, stdin, deadline, self._config.timeout_seconds, self._config.processes)

    def _run(self, code: str, stdin: str, deadline: float, seconds: float, processes: int) -> Result:
        source = code.encode(errors="replace")
        try:
            with ExitStack() as stack:
                process, started = self._start(stack, len(source), processes)
                start_by = min(deadline, time.monotonic() + _START_SECONDS)
                given = source + stdin.encode(errors="replace")
                return _follow(process, started, given, start_by, seconds, int(self._config.output_mib * MIB))
        except OSError as error:
            raise SandboxError(f"bubblewrap couldn't be started: {error}") from None

    def _start(self, stack: ExitStack, code_bytes: int, processes: int) -> tuple[subprocess.Popen[bytes], FileIO]:
        """The process, which ends with `stack`, and the pipe on which the launcher says that the program starts."""
        info, their_info = _pipe(stack)
        started, their_started = _pipe(stack)
        their_hold, hold = _pipe(stack)
        their_filter, rules = _pipe(stack)
        with rules:
            rules.write(self._filter)
        command = [*self._command, "--seccomp", their_filter.fileno(), "--info-fd", their_info.fileno()]
        if self._is_root:
            # No limit on processes binds root, so the launcher becomes another user.
            user = _NOBODY
            command += ["--userns-block-fd", their_hold.fileno(), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            # bubblewrap's own first process is then the same user's, and counts too.
            user, processes = os.getuid(), processes + 1
            command += ["--block-fd", their_hold.fileno()]
        command += ["--", interpreter(), "-S", "-P", "-X", "utf8", "-c", self._launcher, their_started.fileno()]
        command += [code_bytes, user, self._config.memory_mib * MIB, processes, *self._packages]
        theirs = (their_info, their_started, their_hold, their_filter)
        process = subprocess.Popen(
            list(map(str, command)),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[file.fileno() for file in theirs],
            env=_VARIABLES,
            cwd="/",
            start_new_session=True,
        )
        stack.enter_context(process)
        first_pid = None
        stack.callback(lambda: _kill(process, first_pid))
        for file in theirs:
            file.close()
        # Without this report bubblewrap has failed, and its stderr says why.
        if report := info.readall():
            first_pid = json.loads(report)["child-pid"]
            self._prepare(Path(f"/proc/{first_pid}"))
        hold.close()
        return process, started

    def _prepare(self, first: Path) -> None:
        """Sets up the sandbox's first process, which waits for that."""
        with suppress(OSError):  # It only says whom to kill first if the machine runs out of memory.
            (first / "oom_score_adj").write_text("1000")
        if self._is_root:
            for name in ("uid_map", "gid_map"):
                (first / name).write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")


def _follow(
    process: subprocess.Popen[bytes], started: FileIO, given: bytes, start_by: float, seconds: float, most_bytes: int
) -> Result:
    """Feeds the program and collects its output, until it ends or exceeds a limit. Its time counts from its start."""
    assert process.stdin
    assert process.stdout
    assert process.stderr
    stdout, stderr, unsent = bytearray(), bytearray(), memoryview(given)
    has_started, end = False, start_by
    exceeded: Literal["time", "output"] | None = None
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdin, selectors.EVENT_WRITE)
        for file, received in ((started, None), (process.stdout, stdout), (process.stderr, stderr)):
            selector.register(file, selectors.EVENT_READ, received)
        while selector.get_map() and not exceeded:
            ready = selector.select(end - time.monotonic())
            for key, _ in ready:
                if key.fileobj is process.stdin:
                    try:
                        unsent = unsent[os.write(key.fd, unsent) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                elif not (data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                elif key.fileobj is started:
                    has_started, end = True, time.monotonic() + seconds
                else:
                    key.data.extend(data)
            if len(stdout) + len(stderr) > most_bytes:
                exceeded = "output"
            elif time.monotonic() >= end and selector.get_map() and process.poll() is None:
                exceeded = "time"
    printed, errors = (output[:most_bytes].decode(errors="replace") for output in (stdout, stderr))
    if not has_started:
        raise SandboxError(f"bubblewrap failed: {errors.strip()[-500:] or 'it did not start in time'}")
    if exceeded:
        return Result(printed, errors, None, exceeded)
    # A signal that ends the program is an exit code above 128. This one came from outside.
    if process.wait() < 0:
        raise SandboxError(f"bubblewrap was ended by signal {-process.returncode}")
    return Result(printed, errors, process.returncode)


def _kill(process: subprocess.Popen[bytes], first_pid: int | None) -> None:
    """The end of a namespace's first process takes all others with it, and bubblewrap waits for that."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(first_pid or process.pid, signal.SIGKILL)


def _pipe(stack: ExitStack) -> tuple[FileIO, FileIO]:
    reader, writer = os.pipe()
    return stack.enter_context(FileIO(reader, "r")), stack.enter_context(FileIO(writer, "w"))


def _is_root() -> bool:
    """Whether this is the machine's root. The root of a rootless container is an ordinary user outside it."""
    ranges = [line.split()[:2] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return os.getuid() == 0 and ["0", "0"] in ranges
