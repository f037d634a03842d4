"""Turns the bytes of a text file into text."""

import json

from rl_config.errors import ConfigError


def decode(data: bytes, name: object, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> str:
    """The text, with each line end as a line feed. `name` says in messages what it is.

    Without `encoding` it must be Unicode: UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
    """
    codec = encoding or json.detect_encoding(data)
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}, line {line}: not {codec.upper().removesuffix('-SIG')} text. {advice}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
