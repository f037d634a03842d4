"""Refuses settings that would take minutes or gigabytes to spell out."""

import re
from typing import Any

from rl_config.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.values):\s*)?(\.*)([\w.\[\]-]+)(?![\w.\[\]-]*:)")


def weight(value: Any) -> int:
    """What one value counts toward `MAX_VALUES`."""
    return 1 + len(value) // 1000 if isinstance(value, str) else 1


def check_size(name: object, *, values: int = 0, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"{name}: settings are nested more than {MAX_DEPTH} levels deep, which is the limit.")
    if values > MAX_VALUES:
        raise ConfigError(
            f"{name}: the settings hold more than {MAX_VALUES:,} values, which is the limit. "
            "Aliases and interpolations count as what they stand for."
        )


def check_interpolations(tree: dict[str, Any]) -> None:
    """Counts what resolving would produce, without producing it."""
    sizes: dict[tuple[str, ...], int] = {}

    def size(wanted: list[str], depth: int) -> int:
        node: Any = tree
        path: tuple[str, ...] = ()
        for name in wanted:
            if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
                node, path = node[int(name)], (*path, name)
            elif isinstance(node, dict) and name in node:
                node, path = node[name], (*path, name)
            elif isinstance(node, dict | list):
                return 1
        if path not in sizes:
            sizes[path] = 1  # omegaconf reports a circle itself.
            check_size(".".join(path), depth=depth)
            if isinstance(node, dict | list):
                parts = [[*path, str(name)] for name in (node if isinstance(node, dict) else range(len(node)))]
            else:
                references = _REFERENCE.findall(node) if isinstance(node, str) else []
                parts = [[*path[: -len(dots)], *re.findall(r"[\w-]+", key)] for dots, key in references]
            sizes[path] = weight(node) + sum(size(part, depth + 1) for part in parts)
            check_size(".".join(path) or "The config", values=sizes[path])
        return sizes[path]

    size([], 0)
