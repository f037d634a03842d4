"""The names of vLLM's engine arguments, read from its source. Importing vLLM would take the driver many seconds."""

import ast
import difflib
from importlib.util import find_spec
from pathlib import Path

from rl_config import ConfigError, Serving
from rl_config.checks import vllm_arguments


def check_argument_names(serving: Serving) -> None:
    if not serving.options:
        return
    known = argument_names()
    for name in sorted(vllm_arguments(serving.options).keys() - known):
        hints = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
        raise ConfigError(f"{serving.key}.options.{name} is not one of vLLM's engine arguments.{hints}")


def argument_names() -> list[str]:
    """The fields of the dataclass `AsyncEngineArgs` and of its base."""
    package = find_spec("vllm")
    assert package is not None, "Serving.require_library comes first"
    source = (Path(str(package.origin)).parent / "engine" / "arg_utils.py").read_text(encoding="utf-8")
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name in ("EngineArgs", "AsyncEngineArgs"):
            names += [ast.unparse(field.target) for field in node.body if isinstance(field, ast.AnnAssign)]
    return names
