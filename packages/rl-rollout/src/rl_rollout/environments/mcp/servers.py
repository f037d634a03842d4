"""Reads which MCP servers an entry of `rollout.tools` names: a URL, or a JSON file with `mcpServers`."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rl_config import ConfigError
from rl_config.support.endpoints import is_url
from rl_config.support.redaction import is_credential, looks_like_key, redacted, remember

_KINDS = {"type": str, "command": str, "args": list, "env": dict, "cwd": str, "url": str, "headers": dict}
_STDIO_KEYS, _HTTP_KEYS = {"type", "command", "args", "env", "cwd"}, {"type", "url", "headers"}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class HttpServer:
    name: str
    url: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StdioServer:
    name: str
    command: str
    args: list[str]
    env: dict[str, str]
    cwd: Path


def read_servers(entry: str, what: str) -> list[HttpServer | StdioServer]:
    if is_url(entry):
        return [_http_server(redacted(entry), entry, {}, what)]
    path = Path(entry).absolute()
    try:
        listed = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{what}: {path} can't be read as JSON: {error}") from None
    servers = listed.get("mcpServers") if isinstance(listed, dict) else None
    if not isinstance(servers, dict) or not servers:
        raise ConfigError(f"{what}: {path} must hold `mcpServers`, with a `command` or a `url` under each name.")
    return [_server(name, given, path.parent, f"{what}: `{name}` in {path}") for name, given in servers.items()]


def _server(name: str, given: Any, folder: Path, what: str) -> HttpServer | StdioServer:
    if not isinstance(given, dict) or ("url" in given) == ("command" in given):
        raise ConfigError(f"{what} must have either a `command` or a `url`.")
    known = _HTTP_KEYS if "url" in given else _STDIO_KEYS
    for key, value in given.items():
        if key not in known:
            raise ConfigError(f"{what} has `{key}`, which isn't supported. It may have {', '.join(sorted(known))}.")
        if not isinstance(value, _KINDS[key]):
            raise ConfigError(f"{what}: `{key}` must be a {_KINDS[key].__name__}.")
    if given.get("type", "stdio") not in ("stdio", "http", "streamable-http"):
        raise ConfigError(f"{what} has the type `{given['type']}`. Only stdio and streamable HTTP are supported.")
    given = {key: _expanded(value, what) for key, value in given.items()}
    if "url" in given:
        return _http_server(name, given["url"], given.get("headers", {}), what)
    _remember_keys(variables := given.get("env", {}))
    return StdioServer(name, given["command"], given.get("args", []), variables, folder / given.get("cwd", ""))


def _http_server(name: str, url: str, headers: dict[str, str], what: str) -> HttpServer:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError(f"{what} must have an address such as http://127.0.0.1:8000/mcp.")
    _remember_keys({**dict(parse_qsl(parts.query)), **headers, "password": parts.password or ""})
    if not all(re.fullmatch(r"[ -~]*", value) for value in headers.values()):
        raise ConfigError(f"{what} has a header with a line end or a non-ASCII character.")
    return HttpServer(name, url, headers)


def _remember_keys(values: dict[str, str]) -> None:
    for name, value in values.items():
        if is_credential(name, value) or looks_like_key(value):
            remember(value.removeprefix("Bearer "))


def _expanded(value: Any, what: str) -> Any:
    """With each `${NAME}` or `${NAME:-default}` read from the environment."""

    def read(variable: re.Match[str]) -> str:
        found = os.environ.get(variable[1]) or variable[2]
        if found is None:
            raise ConfigError(f"{what} names the environment variable {variable[1]}, which is empty or not set.")
        _remember_keys({variable[1]: found})
        return found

    if isinstance(value, dict):
        return {key: _VARIABLE.sub(read, str(item)) for key, item in value.items()}
    if isinstance(value, list):
        return [_VARIABLE.sub(read, str(item)) for item in value]
    return _VARIABLE.sub(read, value)
