"""A real `vllm serve` on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

_START_SECONDS = 600


@contextlib.contextmanager
def serving(model_path, *arguments):
    """Yields the URL of a float32 server that a run can train against. Later `arguments` override ours."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    ours = ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--logprobs-mode", "processed_logprobs"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model_path, *ours, *arguments]
    with tempfile.TemporaryDirectory(prefix="rl-serve-", dir="/tmp") as folder, open(f"{folder}/log", "w") as log:
        variables = os.environ | {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "VLLM_RPC_BASE_PATH": folder,
            "TMPDIR": folder,
        }
        server = subprocess.Popen(map(str, command), env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(url):
                assert server.poll() is None, "vllm serve has ended"
                assert time.monotonic() < deadline, "vllm serve doesn't answer"
                time.sleep(0.25)
            yield url
        except BaseException:
            print(Path(log.name).read_text()[-20_000:], file=sys.stderr)
            raise
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False
