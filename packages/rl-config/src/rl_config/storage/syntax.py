"""YAML and `${...}` interpolation, read by omegaconf, and the writer that matches them."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl_config.checks.limits import MAX_BYTES, check_interpolations, check_size, weight
from rl_config.errors import ConfigError
from rl_config.keys import join
from rl_config.schema import Config
from rl_config.storage.stored import Unresolved, stored_tree
from rl_config.storage.trees import to_tree
from rl_config.support.text import decode


def read_file(file: Path) -> Any:
    """The settings in a YAML file, with interpolations unresolved."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read the config file {file}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"The config file {file} is larger than {MAX_BYTES >> 20} MiB, which is the limit.")
    text = decode(data, file)
    try:
        text = _prepare(text, file)
        node = yaml.compose(text, yaml.SafeLoader)
        if node is None or node.tag.endswith(":null"):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{file} must hold sections, such as `model:` and `data:`.")
        _refuse_repeats(node, "", file, set())
        return OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{start})" if error.context else ""
        raise ConfigError(f"{file}{line}: not valid YAML: {error.problem}{context}.") from None
    except OmegaConfBaseException as error:
        raise _explain(error, str(error.full_key)) from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid YAML: {_first_line(error)}.") from None


def read_value(text: str, key: str) -> Any:
    """One YAML value, with interpolations unresolved."""
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={_prepare(text, key)}"]))
    except OmegaConfBaseException as error:
        raise _explain(error, key) from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        problem = getattr(error, "problem", None) or _first_line(error)
        advice = "Put text that holds brackets, commas or backslashes in single quotes."
        raise ConfigError(f"{key}={text} is not valid YAML: {problem}. {advice}") from None
    return tree["value"]


def interpolate(tree: dict[str, Any]) -> Any:
    """Resolves `${...}`. Other text is not read back from omegaconf, which gives `???` a meaning of its own."""

    def resolve(parent: Any, name: Any, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {inner: resolve(parent[name], inner, item, join(key, inner)) for inner, item in value.items()}
        if isinstance(value, list):
            return [resolve(parent[name], index, item, join(key, index)) for index, item in enumerate(value)]
        try:
            return to_tree(parent[name], key) if isinstance(value, str) and "${" in value else value
        except (OmegaConfBaseException, RecursionError) as error:
            raise _explain(error, key) from None

    check_interpolations(tree)
    try:
        root = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise _explain(error, str(error.full_key)) from None
    return {name: resolve(root, name, value, name) for name, value in tree.items()}


def escape(tree: Any) -> Any:
    """The tree that `interpolate` turns into this one."""
    return _substitute(r"(\\*)\$\{", r"\1\1\\${", tree)


def to_yaml(config: Config) -> str:
    """Every setting, as YAML that `load_config` reads back to an equal `Config`.

    A secret is written as `${oc.env:NAME}`, so reading it back takes that variable.
    """
    return dump(stored_tree(config))


def dump(tree: Any) -> str:
    tree = escape(tree)
    if read_value(r"\???", "") == "???":  # From 2.4 on, omegaconf takes this backslash for an escape.
        tree = _substitute(r"\A(\\+\?{3})\Z", r"\\\1", tree)
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _substitute(pattern: str, replacement: str, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _substitute(pattern, replacement, value) for name, value in tree.items()}
    if isinstance(tree, list):
        return [_substitute(pattern, replacement, value) for value in tree]
    if isinstance(tree, Unresolved):
        return tree
    return re.sub(pattern, replacement, tree) if isinstance(tree, str) else tree


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        data = str(data)
        # PyYAML would leave "1e-6" bare, which omegaconf reads as a number.
        bare = re.fullmatch(r"[A-Za-z/][\w./:-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(Unresolved, _Dumper.represent_str)


def _prepare(text: str, name: object) -> str:
    """Checks the limits, and quotes digits that YAML takes for another base: 010 for 8, 1:30 for 90."""
    values, pieces, done = 0, [], 0
    opened: list[tuple[str | None, int]] = []
    anchors: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        assert event.end_mark is not None
        place = f"{name}, line {event.start_mark.line + 1}" if isinstance(name, Path) else name
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = weight(event.value)
            values += weight(event.value)
            if not event.style and re.match(r"(\w+:)?\xa0", event.value):
                raise ConfigError(f"{place}: a no-break space, as web pages have. YAML needs a plain space there.")
            if not (event.style or event.tag) and re.fullmatch(r"[-+]?(0[\d_]+|\d+(:\d+)+(\.\d*)?)", event.value):
                pieces += [text[done : event.end_mark.index - len(event.value)], f'"{event.value}"']
                done = event.end_mark.index
        check_size(place, values=values, depth=len(opened))
    return "".join(pieces) + text[done:]


def _refuse_repeats(node: yaml.Node, key: str, file: Path, seen: set[yaml.Node]) -> None:
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for name, value in node.value:
            inner, line = join(key, name.value), name.start_mark.line + 1
            if inner in lines:
                raise ConfigError(f"{file}, line {line}: {inner} is given twice, first on line {lines[inner]}.")
            lines[inner] = line
            _refuse_repeats(value, inner, file, seen)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _refuse_repeats(item, join(key, index), file, seen)


def _explain(error: Exception, key: str) -> ConfigError:
    advice = r" Write \${ for a literal ${." if re.search("Interpolation|Grammar", type(error).__name__) else ""
    return ConfigError(f"{key} can't be resolved: {_first_line(error)}.{advice}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
