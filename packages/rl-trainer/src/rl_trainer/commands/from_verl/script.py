"""Finds the command that starts verl, in a script or in separate arguments."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rl_config import ConfigError
from rl_config.support.text import decode
from rl_trainer.commands.from_verl.shell import Gaps, read_script

MAX_SCRIPT_BYTES = 1 << 20

_OVERRIDE = re.compile(r"\+*[\w@]+(\.[\w@/-]+)+=")
_ENTRY_POINT = re.compile(r"(^|[./])main(_\w+)?(\.py)?$")


class Launch(NamedTuple):
    words: list[str]
    gaps: Gaps
    """Explains the stand-ins in the words."""
    notes: list[str]


def find_launch(arguments: Sequence[str]) -> Launch:
    """One argument may be a script's text or its file. Several are a command line that a shell has already expanded."""
    if len(arguments) == 1 and re.search(r"\s[\"']?\+*[\w.]+=", arguments[0]):
        return _in_script(arguments[0].removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    if len(arguments) == 1 and os.path.isfile(arguments[0]):
        try:
            with Path(arguments[0]).open("rb") as file:
                data = file.read(MAX_SCRIPT_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"Can't read the verl script {arguments[0]}: {error.strerror}.") from None
        if len(data) > MAX_SCRIPT_BYTES:
            raise ConfigError(f"The verl script {arguments[0]} is larger than 1 MiB, which is the limit.")
        return _in_script(decode(data, arguments[0]))
    return Launch(list(arguments), Gaps(), [])


def _in_script(text: str) -> Launch:
    text = re.sub(r"(?m)^```\w*$", "", text)  # As copied from a README.
    reading = read_script(text, os.environ)
    commands = [(line, words) for line, words in reading.commands if any(map(_OVERRIDE.match, words))]
    if not commands:
        stops = f" It stops in line {reading.exit_line}: check the variables that it needs." * bool(reading.exit_line)
        raise ConfigError(f"Found no command with verl settings in the script.{stops}")

    if all(_OVERRIDE.match(words[0]) for _, words in commands):  # No script, but settings on lines of their own.
        commands = [(1, [word for _, words in commands for word in words])]

    def likeness(command: tuple[int, list[str]]) -> tuple[bool, int]:
        _, words = command
        starts_verl = any(_ENTRY_POINT.search(word) for word in words if "=" not in word)
        return starts_verl, sum(bool(_OVERRIDE.match(word)) for word in words)

    chosen = max(commands, key=likeness)
    notes = list(dict.fromkeys(reading.notes))
    for line, words in commands:
        if words == chosen[1]:
            continue
        if _OVERRIDE.match(words[0]):
            keys = ", ".join(word.partition("=")[0] for word in words if _OVERRIDE.match(word))
            notes.append(
                f"Not carried over: {keys}. A shell doesn't pass line {line} to verl, since the command ends above it. "
                "Look for a missing backslash, a comment or a blank line."
            )
        else:
            notes.append(f"Line {line} starts another run. Only one is converted, from line {chosen[0]}.")
    if reading.changes_folder:
        notes.append("The script changes its folder. Relative paths are taken from the current one instead.")
    return Launch(chosen[1], reading.gaps, list(dict.fromkeys(notes)))
