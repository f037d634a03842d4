"""From a file and overrides to a checked `Config`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_config.checks.rules import check
from rl_config.errors import ConfigError
from rl_config.overrides import apply_override
from rl_config.paths import make_absolute
from rl_config.schema import Config
from rl_config.storage.stored import is_unresolved, note_secrets
from rl_config.storage.syntax import escape, interpolate, read_file
from rl_config.storage.trees import expand, to_tree
from rl_config.values import parse_options


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config | None = None, overrides: Sequence[str] = ()
) -> Config:
    """Reads a YAML file, a mapping or a `Config`, applies `key=value` overrides, and checks the result.

    Local paths come out absolute and hub ids as they were. Any mistake is a `ConfigError`. No key is required
    and no path has to exist, since commands differ in what they use: see `require`.
    """
    folder, name = Path.cwd(), "run"
    if isinstance(source, str | os.PathLike):
        file = Path(os.path.expanduser(source)).absolute()
        given = read_file(file)
        folder = file.parent.resolve()
        name = folder.name if file.stem == "config" else file.stem
    elif isinstance(source, Config):
        given = escape(to_tree(source))
    elif source is None or isinstance(source, Mapping):
        given = to_tree(source)
    else:
        raise ConfigError(f"Settings come from a file name, a mapping or a Config, not from {type(source).__name__}.")

    tree = expand(Config, given, "")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    overridden = [key for override in overrides for key in apply_override(tree, override)]
    resolved = interpolate(tree)
    note_secrets(tree, resolved)
    config = parse_options(Config, resolved, "")
    make_absolute(config, lambda key: Path.cwd() if _comes_from(overridden, key, tree) else folder)
    config.trainer.output_dir = config.trainer.output_dir or str(Path.cwd() / "runs" / name)
    config.note_given([*(source.given if isinstance(source, Config) else _keys(given)), *overridden])
    check(config)
    return config


def load_stored(file: Path) -> Config:
    """Reads what `to_yaml` wrote, to look at and not to run. It needs no variable: each secret stays `${...}` text."""

    def as_text(value: Any, name: object = None) -> Any:
        if isinstance(value, dict):
            return {inner: as_text(item, inner) for inner, item in value.items()}
        if isinstance(value, list):
            return [as_text(item) for item in value]
        if not is_unresolved(value):
            return value
        return {"*": escape(value)} if name == "kwargs" else escape(value)

    return parse_options(Config, interpolate(expand(Config, as_text(read_file(file)), "")), "")


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    if not isinstance(tree, dict):
        return
    for name, value in tree.items():
        yield f"{prefix}{name}"
        yield from _keys(value, f"{prefix}{name}.")


def _comes_from(overridden: list[str], key: str, tree: dict[str, Any]) -> bool:
    """Whether an override wrote this key's value. `val: ${data.train}` was written wherever `data.train` was."""
    node: Any = tree
    names = key.split(".")
    while names and isinstance(node, dict | list):
        name = names.pop(0)
        node = (node if isinstance(node, dict) else {str(index): item for index, item in enumerate(node)}).get(name)
    if isinstance(node, str) and (reference := re.fullmatch(r"\$\{(\w[\w.]*)\}", node)):
        return _comes_from(overridden, ".".join([reference[1], *names]), tree)
    return any(f"{key}.".startswith(f"{done}.") for done in overridden)
