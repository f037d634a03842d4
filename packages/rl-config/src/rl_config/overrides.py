"""`key=value` overrides."""

import os
import re
import typing
from typing import Any, Literal

from rl_config.errors import ConfigError
from rl_config.keys import is_open, is_section, item_hint, join, long_form, settings_of, unknown_key
from rl_config.schema import Config
from rl_config.sections.data import SourceConfig
from rl_config.storage.syntax import read_value
from rl_config.storage.trees import SHORT_FORMS, expand
from rl_config.support.text import decode
from rl_config.values import alternatives, describe, show

_QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""")
_WORD = re.compile(r"[-+]?[\w.][\w.+-]*")


def apply_override(tree: dict[str, Any], override: str) -> list[str]:
    """Changes an expanded tree in place, and returns the keys that were set."""
    key, equals, text = override.removeprefix("\ufeff").removesuffix("\r").partition("=")
    key = re.sub(r"\[(\d+)\]", r".\1", key.strip())
    if not equals or not all(key.split(".")):
        raise ConfigError(f"The override {show(override)} is not of the form key=value, as in trainer.steps=10.")
    # Bytes that the locale can't read. As a file's name they are right already.
    if re.search("[\udc80-\udcff]", text) and not os.path.exists(text):
        text = decode(os.fsencode(text), f"The override of {key}")
    return _assign(tree, key, _read(_hint_of(key), text, key))


def _hint_of(key: str) -> Any:
    hint: Any = Config
    parent = ""
    for name in key.split("."):
        if is_section(hint := long_form(hint)):
            if name not in settings_of(hint):
                raise unknown_key(key, hint, parent)
            hint = settings_of(hint)[name].hint
        elif item_hint(hint):
            if not name.isdecimal():
                raise ConfigError(f"Unknown key {key}: {parent} is a list. Name an item by number, as in {parent}.0.")
            hint = item_hint(hint)
        elif is_open(hint):
            hint = Any
        else:
            raise ConfigError(f"Unknown key {key}: {parent} is {describe(hint)} and has no keys of its own.")
        parent = join(parent, name)
    return hint


def _read(hint: Any, text: str, key: str) -> Any:
    """YAML has a say only where its syntax is clearly meant: it would take `a: b` for a mapping and drop `# c`."""
    bare = text.strip()
    kinds = {str if typing.get_origin(kind) is Literal else kind for kind in alternatives(hint)}
    is_text = str in kinds and kinds <= {str, type(None)}
    text_or_more = str in kinds and not kinds & {bool, int, float}
    takes_text = text_or_more or any(kind in (str, *SHORT_FORMS) for kind in alternatives(item_hint(hint) or hint))
    if bare == "null" or not (bare or text_or_more or hint is Any):
        return None
    if bare.startswith(("[", "{")) and not is_text:
        return read_value(bare, key)
    if int in kinds and re.fullmatch(r"[-+]?0[0-9]{1,20}", bare):
        return int(bare)
    if _QUOTED.fullmatch(bare) or (not takes_text and _WORD.fullmatch(bare)):
        return read_value(bare, key)
    return text


def _assign(tree: dict[str, Any], key: str, value: Any) -> list[str]:
    hint = _hint_of(key)
    if is_section(hint) and hint not in SHORT_FORMS and isinstance(value, dict):
        return [done for name, item in value.items() for done in _assign(tree, join(key, name), item)]
    node: Any = tree
    names = key.split(".")
    for depth, name in enumerate(names):
        parent = ".".join(names[:depth])
        slot: Any = name
        if isinstance(node, list):
            if not name.isdecimal() or int(name) >= len(node):
                raise ConfigError(f"Can't set {key}: {parent} has {len(node)} item(s), numbered from 0.")
            slot = int(name)
        elif not isinstance(node, dict):
            raise ConfigError(f"Can't set {key}: {parent} is {show(node)}. Set {parent} as a whole.")
        if depth == len(names) - 1:
            node[slot] = expand(hint, value, key)
        elif isinstance(node, list) and isinstance(node[slot], str) and _is_source(names[: depth + 1], node[slot]):
            node[slot] = {"path": node[slot]}
            node = node[slot]
        else:
            node = node[slot] if isinstance(node, list) else node.setdefault(slot, {})
    return [key]


def _is_source(names: list[str], value: str) -> bool:
    """Whether it is a plain path in a list of sources, which becomes `{path: ...}` to take another key."""
    return long_form(_hint_of(".".join(names))) is SourceConfig and not value.startswith("${")
