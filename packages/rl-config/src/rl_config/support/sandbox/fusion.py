"""A client for a SandboxFusion service (https://github.com/bytedance/SandboxFusion)."""

import http.client
import json
import math
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from rl_config.errors import ConfigError
from rl_config.sections.sandbox import SandboxConfig
from rl_config.support import retries
from rl_config.support.endpoints import read_api_key, takes_proxy
from rl_config.support.redaction import redacted
from rl_config.support.sandbox.base import MIB, Result, SandboxError

_RETRIES = 5
# What an answer may take besides the program's own time.
_QUEUE_SECONDS = 60.0
_TRIAL_SECONDS = 30.0


class _Setback(Exception):
    """A try that may go better next time."""

    def __init__(self, problem: str, status: int = 0, asked_seconds: float = 0.0) -> None:
        super().__init__(problem)
        self.status, self.asked_seconds = status, asked_seconds


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to another server."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


class SandboxFusion:
    """Construction raises `ConfigError` unless the service runs a trial program."""

    def __init__(self, config: SandboxConfig, key: str) -> None:
        address = urlsplit(config.url or "")
        self._config, self._name = config, f"the SandboxFusion service at {address.netloc} ({key}.url)"
        self._url = address._replace(path=f"{address.path.rstrip('/').removesuffix('/run_code')}/run_code").geturl()
        self._headers = {"Content-Type": "application/json"}
        if secret := read_api_key(config.api_key_env, key):
            self._headers["Authorization"] = f"Bearer {secret}"
        proxies = urllib.request.ProxyHandler(None if takes_proxy(address.hostname or "") else {})
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)
        try:
            trial = self._run("print(input())", "ready", time.monotonic() + _TRIAL_SECONDS, most_retries=2)
        except SandboxError as error:
            raise ConfigError(f"Code that a model wrote runs only in a sandbox, and {error}.") from None
        if trial.stdout.strip() != "ready":
            raise ConfigError(f"A trial program gave no right answer on {self._name}: {_excerpt(trial)}")

    def run(self, code: str, stdin: str = "", *, deadline: float = math.inf) -> Result:
        return self._run(code, stdin, deadline, _RETRIES)

    def _run(self, code: str, stdin: str, deadline: float, most_retries: int) -> Result:
        request = {
            "language": "python",
            # The service can't write a lone surrogate to a file, and would take the blame for that.
            "code": code.encode(errors="replace").decode(),
            "stdin": stdin.encode(errors="replace").decode(),
            "run_timeout": self._config.timeout_seconds,
            "memory_limit_MB": self._config.memory_mib,
        }
        body, failures = json.dumps(request).encode(), 0
        while True:
            seconds = min(self._config.timeout_seconds + _QUEUE_SECONDS, max(deadline - time.monotonic(), 0.001))
            try:
                return self._read(self._post(body, seconds))
            except _Setback as setback:
                failures += 1
                delay = retries.retry_delay(failures, setback.status, setback.asked_seconds)
                too_late = time.monotonic() + delay > deadline or delay > retries.LONGEST_RETRY_AFTER_SECONDS
                if failures > most_retries or too_late:
                    raise SandboxError(f"{self._name} {setback}, on try {failures}") from None
            time.sleep(delay)

    def _post(self, body: bytes, seconds: float) -> bytes:
        try:
            with self._opener.open(urllib.request.Request(self._url, body, self._headers), timeout=seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            error.close()
            problem = f"answers with status {error.code}"
            if not retries.is_temporary(error.code):
                raise SandboxError(f"{self._name} {problem}") from None
            raise _Setback(problem, error.code, retries.retry_after(error.headers.get("Retry-After"))) from None
        except (OSError, http.client.HTTPException) as error:
            raise _Setback(f"gives no answer ({_excerpt(getattr(error, 'reason', error))})") from None

    def _read(self, body: bytes) -> Result:
        try:
            answer = json.loads(body)
        except ValueError:
            raise SandboxError(f"{self._name} answers with something other than JSON: {_excerpt(body)}") from None
        match answer:
            case {"status": "SandboxError"}:
                raise _Setback(f"reports an error of its own: {_excerpt(answer.get('message'))}")
            case {"run_result": {"status": "Finished" | "TimeLimitExceeded" as status} as run}:
                stdout, stderr = str(run.get("stdout") or ""), str(run.get("stderr") or "")
                most = int(self._config.output_mib * MIB)
                if len((stdout + stderr).encode(errors="replace")) > most:
                    return Result(stdout[:most], stderr[:most], None, "output")
                if status == "TimeLimitExceeded":
                    return Result(stdout, stderr, None, "time")
                if isinstance(exit_code := run.get("return_code"), int):
                    return Result(stdout, stderr, exit_code)
        raise SandboxError(f"{self._name} answers with no program's result: {_excerpt(answer)}")


def _excerpt(value: Any) -> str:
    return redacted(str(value)[:3000])[:300]
