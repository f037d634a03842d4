"""Settings as they are written down: with `${oc.env:NAME}` in the place of each secret.

A `Config` holds resolved values, and is copied freely. So where each came from is noted here, by key and value.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from rl_config.keys import join
from rl_config.schema import Config
from rl_config.storage.trees import to_tree
from rl_config.support.redaction import SCHEME, environment_keys, is_credential, looks_like_key, remember

_VARIABLE = re.compile(r"""\$\{\s*oc\.env:\s*['"]?(\w+)""")
_DEFAULT = re.compile(r"""\$\{\s*oc\.env:\s*(?P<variable>\w+)\s*,[\s'"]*(?P<default>[^{}]*?)[\s'"]*\}""")
_URL = re.compile(rf"(?i)(?P<scheme>{SCHEME})(?:(?P<user>[^\s/?]*)@)?(?P<rest>[^\s?]*)(?:\?(?P<query>\S+))?")
_ONLY_INTERPOLATIONS = re.compile(r"(?:(?:[\w-]+=)?\$\{[^{}]*\}&?)+")

_templates: dict[tuple[str, str], str] = {}


class Unresolved(str):
    """An interpolation that stands for a secret."""


def note_secrets(written: dict[str, Any], resolved: dict[str, Any]) -> None:
    """Takes settings before and after interpolation, and remembers their secrets and how those were written."""
    names = {name for _, text in _texts(written, "") for name in _VARIABLE.findall(text)}
    used = {name: os.environ[name] for name in names if os.environ.get(name)}

    def visit(template: Any, value: Any, key: str) -> None:
        if isinstance(template, dict):
            for name, item in template.items():
                visit(item, value[name], join(key, name))
        elif isinstance(template, list):
            for index, item in enumerate(template):
                visit(item, value[index], join(key, index))
        elif isinstance(template, str) and "${" in template:
            _note(key, template, value, used)

    visit(written, resolved, "")
    _hide(resolved, "")


def stored_tree(config: Config) -> dict[str, Any]:
    """Every setting, with an `Unresolved` for each secret. This is what files and loggers get."""
    return without_secrets(to_tree(config))


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = _hide(settings, "")
    return tree


def is_unresolved(value: Any) -> bool:
    """Whether this value of a stored file stands for a secret. In its other text, each `${` is escaped."""
    return isinstance(value, str) and bool(re.search(r"(?<!\\)(\\\\)*\$\{", value))


def _note(key: str, template: str, value: Any, used: dict[str, str]) -> None:
    named, texts = _VARIABLE.findall(template), [text for _, text in _texts(value, key)]
    # A reference to another setting reads the environment if that one does.
    read = {name: held for name, held in used.items() if name in named or any(held in text for text in texts)}
    if not (named or read):
        return
    names = key.split(".")
    keys = {held for name, held in read.items() if is_credential(name, held)}
    if any(name.endswith(("kwargs", "options")) for name in names):
        keys |= {held for held in read.values() if looks_like_key(held) or is_credential(names[-1], held)}
    is_address = "url" in names or "urls" in names
    if is_address:
        keys |= {held for held in read.values() if looks_like_key(held)}
    if keys or is_address or "kwargs" in names:
        _templates[_place(key, value)] = _DEFAULT.sub(lambda found: _without_secret(found, names[-1]), template)
        for held in read.values():
            remember(held, key=held in keys)


def _without_secret(interpolation: re.Match[str], name: str) -> str:
    """`${oc.env:NAME,default}`, without its default if that is a secret too."""
    variable, default = interpolation["variable"], interpolation["default"]
    is_named = default != "null" and (is_credential(name, default) or is_credential(variable, default))
    if is_key := is_named or looks_like_key(default):
        remember(default, key=is_named)
    return f"${{oc.env:{variable}}}" if is_key or re.search("://.*[?@]", default) else interpolation[0]


def _hide(value: Any, key: str) -> Any:
    if template := _templates.get(_place(key, value)):
        for name, text in _texts(value, key):
            _hide_text(text, name)
        return Unresolved(_hide_url(template, key, is_template=True) or template)
    if isinstance(value, dict):
        return {name: _hide(item, join(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_hide(item, join(key, index)) for index, item in enumerate(value)]
    return _hide_text(value, key) if isinstance(value, str) else value


def _hide_text(text: str, key: str) -> str:
    """A secret that was given as it is, as by a shell's `$KEY` or from Python, gets a variable to be read from."""
    if re.fullmatch(r"(Bearer )?\$\{oc\.env:\w+\}", text):
        return text
    names = [name for name in key.split(".") if not name.isdecimal()]
    if any(name.endswith(("kwargs", "options")) for name in names[:-1]):
        for variable, held in environment_keys().items():
            if held == text:
                return Unresolved(f"${{oc.env:{variable}}}")
        if is_credential(names[-1], text) or re.fullmatch(r"Bearer \S{12,}", text):
            remember(text.removeprefix("Bearer "))
            return _variable(key)
    return _hide_url(text, key, is_template=False) or text


def _hide_url(text: str, key: str, *, is_template: bool) -> Unresolved | None:
    if not (url := _URL.fullmatch(text) or (is_template and _URL.fullmatch(f"none://{text}"))):
        return None
    parts = {name: url[name] for name in ("user", "query") if url[name]}
    given = {name: part for name, part in parts.items() if not (is_template and _ONLY_INTERPOLATIONS.fullmatch(part))}
    if not given:
        return None
    for part in given.values():
        for secret in (part, part.partition(":")[2], *(value for _, value in parse_qsl(part))):
            remember(secret, key=looks_like_key(secret))
    parts |= {name: _variable(f"{key}.{name}") for name in given}
    user, query = f"{parts['user']}@" if "user" in parts else "", f"?{parts['query']}" if "query" in parts else ""
    return Unresolved(f"{url['scheme'].removeprefix('none://')}{user}{url['rest']}{query}")


def _variable(key: str) -> Unresolved:
    return Unresolved(f"${{oc.env:{re.sub(r'[^A-Z0-9]', '_', key.upper())}}}")


def _place(key: str, value: Any) -> tuple[str, str]:
    """An item may move within its list."""
    return re.sub(r"\.\d+(?=\.|$)", "", key), json.dumps(value, default=str, skipkeys=True)


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, join(key, name))
    elif isinstance(value, str):
        yield key, value
