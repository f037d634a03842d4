"""A server on loopback with SandboxFusion's `/run_code`, which really runs the code, in our own sandbox."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rl_config import SandboxConfig
from rl_config.support.sandbox import open_sandbox


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((request, self.headers["Authorization"]))
        if self.server.faults and (fault := self.server.faults.pop(0)):
            status, answer, *headers = fault
        elif self.path == "/run_code" and request["language"] == "python":
            status, answer, headers = 200, run_code(request), []
        else:
            status, answer, headers = 404, {"detail": "Not Found"}, []
        with contextlib.suppress(OSError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


def run_code(request):
    config = SandboxConfig(timeout_seconds=request["run_timeout"], memory_mib=request["memory_limit_MB"])
    result = open_sandbox(config).run(request["code"], request["stdin"] or "")
    run = {
        "status": "TimeLimitExceeded" if result.exceeded else "Finished",
        "return_code": result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
    }
    status = "Success" if result.exit_code == 0 else "Failed"
    return {"status": status, "message": "", "compile_result": None, "run_result": run, "files": {}}


@contextlib.contextmanager
def sandbox_service():
    """It has `url`, and the requests it has `seen`. It first answers with its `faults`: (status, JSON, *headers).

    A fault of None lets one request through.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.faults = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
