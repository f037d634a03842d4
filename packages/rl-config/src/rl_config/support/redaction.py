"""Keeps secrets out of text. They are the values that `remember` was given, and the environment's keys and tokens."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
SCHEME = r"[a-z][a-z\d+.-]{1,30}://"
_PIECE = 8
_SHORTEST_KEY = 4
_SURE_NAME = re.compile(
    r"(.*[_-]|.*[a-z\d](?=[A-Z]))?"  # Words that come before, in snake case or camel case.
    r"(?i:(api|access|secret|private|auth)[_-]?key|(api|access|auth|bearer|hf|hub)[_-]?token"
    r"|secret|.*password|passwd|authorization|cookie)"
)
# Also `answer_key` and `eos_token`, so the value decides.
_POSSIBLE_NAME = re.compile(r"(?i).*(key|token|auth|sig|signature|credential)s?")
_URL = re.compile(rf"""(?i)(?P<scheme>\b{SCHEME})(?P<user>[^\s/?"']*@)?(?P<rest>[^\s?"']*)(?P<query>\?[^\s"']+)?""")

_keys: set[str] = set()
_values: set[str] = set()


def remember(secret: str, *, key: bool = True) -> None:
    """From now on `redacted` masks this. A value that is no `key`, such as an address, is masked only as a whole."""
    secret = secret.strip()
    if key and len(secret) >= _SHORTEST_KEY:
        _keys.add(secret)
    elif len(secret) >= _PIECE:
        _values.add(secret)


def looks_like_key(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-]{16,}", value.strip(), re.ASCII))


def is_credential(name: str, value: str) -> bool:
    """Whether a setting or variable of this name holds a key with this value."""
    if _SURE_NAME.fullmatch(name):
        return bool(value)
    return bool(_POSSIBLE_NAME.fullmatch(name)) and looks_like_key(value)


def environment_keys() -> dict[str, str]:
    """The variables that hold a key, such as `HF_TOKEN`. Users' code reads them without our knowing."""
    return {
        name: value.strip() for name, value in os.environ.items() if len(value) >= 12 and is_credential(name, value)
    }


def redacted(text: str) -> str:
    """A message with no secret, and with no URL's query or password."""
    text = _masked(text, {*_values, *(keys := _all_keys())})
    # A server may echo a key in part, so each word that shares a piece with one goes. Plain words aren't keys.
    pieces = {key[at : at + _PIECE] for key in keys for at in range(len(key) - _PIECE + 1)}
    if found := [piece for piece in pieces if piece in text and not re.fullmatch(r"[a-z_ -]+", piece)]:
        text = re.sub(r"""[^\s"']+""", lambda word: MASK if any(p in word[0] for p in found) else word[0], text)
    return _URL.sub(_without_credentials, text)


def without_keys[T](value: T) -> T:
    """Text, or lists and mappings of it, with each whole key masked. For what users and models wrote."""
    # A stand-in such as `EMPTY` or `none` is also a word that a model may write.
    keys = {key for key in _all_keys() if len(key) >= _PIECE}

    def mask(item: Any) -> Any:
        if isinstance(item, str):
            for form in forms:
                item = item.replace(form, MASK)
            return item
        if isinstance(item, list | tuple):
            return [mask(inner) for inner in item]
        if isinstance(item, Mapping):
            return {mask(name): mask(inner) for name, inner in item.items()}
        return item

    forms = _forms(keys)
    masked: T = mask(value) if forms else value
    return masked


def _all_keys() -> set[str]:
    return {*_keys, *environment_keys().values()}


def _forms(secrets: set[str]) -> list[str]:
    """As they are, and as URLs, JSON and Python write them. The longest come first, since one may hold another."""
    forms = {form for s in secrets for form in (s, quote(s), quote_plus(s), json.dumps(s)[1:-1], repr(s)[1:-1])}
    return sorted(forms, key=len, reverse=True)


def _masked(text: str, secrets: set[str]) -> str:
    for form in _forms(secrets):
        if len(form) >= _PIECE:
            text = text.replace(form, MASK)
        else:
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text)
    return text


def _without_credentials(url: re.Match[str]) -> str:
    user, query = f"{MASK}@" if url["user"] else "", f"?{MASK}" if url["query"] else ""
    return f"{url['scheme']}{user}{url['rest']}{query}"
