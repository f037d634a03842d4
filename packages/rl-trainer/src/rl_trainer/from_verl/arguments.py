"""Reads a verl command line, as separate arguments or as the pasted text of a script."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rl_config import ConfigError
from rl_config.syntax import read_value
from rl_trainer.from_verl.tables import SPELLINGS

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([\w.]+)(?::?-([^{}]*))?\})")


class Setting(NamedTuple):
    written: str
    value: Any


def read_arguments(arguments: Sequence[str]) -> tuple[dict[str, Setting], list[tuple[str, str]]]:
    """The settings under the names that the tables use, and each argument that is none, with the reason."""
    settings: dict[str, Setting] = {}
    unread, variables = [], dict(os.environ)
    for word in _words(arguments):
        key, equals, text = word.lstrip("+").partition("=")
        text = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2]) or found[3] or found[0], text)
        if key in ("--config-name", "-cn") and (named := re.fullmatch(r"ppo_(megatron_)?trainer(\.yaml)?", text)):
            settings.setdefault("actor.strategy", Setting(word, "megatron" if named[1] else "fsdp"))
        elif key.startswith(("--config-", "-cn", "-cp", "~")):
            unread.append((word, "Hydra's config files and deletions are not read"))
        elif equals and re.fullmatch(r"[\w.@/-]+", key):
            variables[key] = text
            if key.isidentifier() and key != "model_engine":
                continue  # A variable of the script.
            try:
                if re.search(r"\$[\w({]", text):
                    raise ConfigError("its value needs a shell. Pass the arguments unquoted, or write the value out")
                values = list(_flatten(key, _value(text, key)))
            except ConfigError as error:
                unread.append((word, str(error).rstrip(".")))
                continue
            settings |= {_respell(name): Setting(f"{key}={text}", value) for name, value in values}
    if not settings:
        raise ConfigError("Found no verl settings. Give them as key=value, such as data.train_batch_size=1024.")
    return settings, unread


def _words(arguments: Sequence[str]) -> Iterator[str]:
    if len(arguments) == 1 and re.search(r"\s\+*[\w.]+=", arguments[0]):
        # shlex would start a comment in the middle of a word too.
        text = re.sub(r"(?m)^\s*#.*", "", arguments[0].removeprefix("\ufeff"))
        try:
            arguments = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", text))
        except ValueError as error:
            raise ConfigError(f"Can't split the verl command line: {error}.") from None
    words = (word.strip() for word in arguments)
    for word in words:
        yield f"{word}={next(words, '')}" if re.fullmatch(r"--config-\w+|-c[np]", word) else word


def _value(text: str, key: str) -> Any:
    if text.startswith("{"):
        text = re.sub(r"([{,]\s*\w+):", r"\1: ", text)  # Hydra needs no space there, but YAML does.
    if text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"[\w.+-]+", text):
        return None if text == "None" else read_value(text, key)
    return text or None


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flatten(f"{key}.{name}", item)
    else:
        yield key, value


def _respell(key: str) -> str:
    for pattern, name in SPELLINGS.items():
        key = re.sub(pattern, name, key)
    return key
