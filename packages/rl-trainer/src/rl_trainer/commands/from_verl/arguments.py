"""Reads Hydra's overrides into settings, under the names that the tables use."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_config import ConfigError
from rl_config.storage import read_value
from rl_config.support.redaction import MASK, is_credential
from rl_trainer.commands.from_verl.script import find_launch
from rl_trainer.commands.from_verl.shell import Gaps, known
from rl_trainer.commands.from_verl.tables import BACKEND_SECTIONS, BACKENDS, SPELLINGS

_INTERPOLATION = re.compile(r"\$\{(\w+(?:\.\w+)+)\}")


class Setting(NamedTuple):
    written: str
    """As a message shows it."""
    value: Any


@dataclass
class Arguments:
    settings: dict[str, Setting] = field(default_factory=dict)
    unread: list[tuple[str, str]] = field(default_factory=list)
    """Each argument that gives no setting, with the reason."""
    notes: list[str] = field(default_factory=list)


def read_arguments(arguments: Sequence[str]) -> Arguments:
    launch = find_launch(arguments)
    read = Arguments(notes=launch.notes)
    overrides = _overrides(launch.words, launch.gaps, read)
    given: dict[str, Setting] = {}
    for key, text in overrides.items():
        text = _INTERPOLATION.sub(lambda found: overrides.get(found[1], found[0]), text)
        secret = is_credential(key.rpartition(".")[2], text)
        written = f"{key}={MASK if secret else launch.gaps.shown(text)}"
        try:
            if secret:
                raise ConfigError("a key doesn't belong in a config. Where it is needed, write ${oc.env:NAME}")
            given |= {name: Setting(written, value) for name, value in _values(key, text, launch.gaps, read)}
        except ConfigError as error:
            read.unread.append((written, str(error).rstrip(".")))
    _respell(given, read)
    if not read.settings:
        reasons = "".join(f" {written}: {reason}." for written, reason in read.unread[:3])
        raise ConfigError(
            f"Found no verl settings. Give them as key=value, such as data.train_batch_size=1024.{reasons}"
        )
    return read


def _overrides(words: list[str], gaps: Gaps, read: Arguments) -> dict[str, str]:
    """The text of each key. As in Hydra, the last one counts."""
    overrides: dict[str, str] = {}
    for word in _joined(words):
        key, equals, text = word.lstrip("+").partition("=")
        key = known(key) or key
        if key in ("--config-name", "-cn") and (named := re.fullmatch(r"ppo_(megatron_)?trainer(\.yaml)?", text)):
            overrides.setdefault("model_engine", "megatron" if named[1] else "fsdp")
        elif key.startswith(("--config-", "-cn", "-cp", "~")):
            read.unread.append((gaps.shown(word), "Hydra's config files and deletions are not read"))
        elif cause := gaps.cause_in(key):
            read.unread.append((f"an argument, {gaps.shown(key)}", f"it depends on {cause}"))
        elif equals and re.fullmatch(r"[\w.@/-]+", key) and (key == "model_engine" or not key.isidentifier()):
            overrides[key] = text
    return overrides


def _joined(words: list[str]) -> Iterator[str]:
    stripped = (word.strip() for word in words)
    for word in stripped:
        yield f"{word}={next(stripped, '')}" if re.fullmatch(r"--config-\w+|-c[np]", word) else word


def _values(key: str, text: str, gaps: Gaps, read: Arguments) -> list[tuple[str, Any]]:
    plain, unset = known(text), " and ".join(f"${name}" for name in gaps.unset_in(text))
    if plain is None:
        raise ConfigError(f"it depends on {gaps.cause_in(text)}")
    if re.search(r"\$[\w({]", plain):
        raise ConfigError("its value needs a shell or Hydra. Pass the arguments unquoted, or write the value out")
    if not plain:
        raise ConfigError(f"it needs {unset}, which is not set" if unset else "its value is empty")
    if unset:
        read.notes.append(f"Check {key}={plain}: it uses {unset}, which is not set, and so empty.")
    return list(_flatten(key, _value(plain, key)))


def _value(text: str, key: str) -> Any:
    if text.startswith("{"):
        text = re.sub(r"([{,]\s*\w+):", r"\1: ", text)  # Hydra needs no space there, but YAML does.
    if text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"[\w.+-]+", text):
        return None if text == "None" else read_value(text, key)
    return text


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flatten(f"{key}.{name}", item)
    else:
        yield key, value


def _respell(given: dict[str, Setting], read: Arguments) -> None:
    """Gives one name to what verl spells in several ways. Of two settings that then meet, one is left out."""
    if "model_engine" in given and "actor_rollout_ref.actor.strategy" in given:
        del given["model_engine"]
    # A config file of the user's own may choose Megatron, and only then does verl have its section.
    if "actor_rollout_ref.actor.strategy" not in given and any(".actor.megatron." in key for key in given):
        given.setdefault("model_engine", Setting("model_engine=megatron", "megatron"))
    chosen = given.get("actor_rollout_ref.actor.strategy") or given.get("model_engine")
    backend = BACKENDS.get(str(chosen.value)) if chosen else None
    for key, setting in given.items():
        section = re.match(r"actor_rollout_ref\.actor\.(\w+)\.", key)
        if backend and section and BACKEND_SECTIONS.get(section[1], backend) != backend:
            read.unread.append((setting.written, f"the actor's backend is {backend}"))
            continue
        for pattern, name in SPELLINGS.items():
            key = re.sub(pattern, name, key)
        earlier = read.settings.get(key)
        if earlier and earlier.value != setting.value:
            # verl reads a size from whichever of its two places turns the feature on.
            is_size = key.endswith(("sequence_parallel_size", "lora_rank"))
            if is_size and setting.value in (None, 0, 1):
                earlier, setting = setting, earlier
            read.unread.append((earlier.written, f"{setting.written} sets the same"))
        read.settings[key] = setting
