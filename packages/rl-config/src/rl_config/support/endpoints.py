"""The addresses and keys of the servers that settings name. No message shows either, since either may be a key."""

import os
import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import parse_qs, urlsplit

from rl_config.errors import ConfigError
from rl_config.support.redaction import remember

_CREDENTIAL = re.compile(r"(?i)(.*[_-]|api|access)?(key|token|secret|password|auth|sig|signature)")


def check_endpoint(url: str, variable: str | None, section: str, name: str = "url") -> None:
    """`url` is the setting `name` of `section`, and `variable` is its `api_key_env`."""
    if variable is not None and not variable.isidentifier():
        raise ConfigError(f"{section}.api_key_env must be the name of an environment variable, not the key itself.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{section}.{name} must be an address such as http://127.0.0.1:8000/v1 or https://host/path.")
    if "@" in parts.netloc or any(map(_CREDENTIAL.fullmatch, parse_qs(parts.query))):
        raise ConfigError(
            f"{section}.{name} holds credentials. "
            f"Put the key into an environment variable, and name that in {section}.api_key_env."
        )


def read_api_key(variable: str | None, section: str) -> str:
    """Empty without a `variable`."""
    secret, key = os.environ.get(variable, "").strip() if variable else "", f"{section}.api_key_env"
    if variable and not secret and variable in os.environ.values():
        # As after `api_key_env: $KEY` or `${oc.env:KEY}`, so the message must not repeat it.
        raise ConfigError(f"{key} must be the name of an environment variable that is set, but is the value of one.")
    if variable and not secret:
        raise ConfigError(f"{key} names the environment variable {variable}, which is empty or not set.")
    if not re.fullmatch(r"[!#-&(-~]*", secret):
        raise ConfigError(f"{key}: the key in {variable} holds a space, a quote or a non-ASCII character.")
    remember(secret)
    return secret


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.rpartition(".")[2] == "localhost"


def is_url(entry: str) -> bool:
    """Whether a setting that may name a file or a server names a server."""
    return entry.startswith(("http://", "https://"))


def takes_proxy(host: str) -> bool:
    """Whether the environment's proxy applies. A server that listens everywhere prints 0.0.0.0 as its address."""
    return not is_loopback(host) and host not in ("0.0.0.0", "::")
