"""The private names of torch and transformers stand in one file, so that an upgrade has one place to check."""

import ast
import functools
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

PACKAGES = Path(__file__).parents[1] / "packages"
COMPAT = PACKAGES / "rl-controller/src/rl_controller/models/compat.py"
WITHOUT_TRANSFORMERS = {PACKAGES / "rl-controller/src/rl_controller" / name for name in ("compat.py", "columns.py")}
LIBRARIES = ("torch", "transformers")
NOT_THEIRS = "torch.ops._C"  # vLLM's operators.


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.startswith("__") and name != "_"


@functools.cache
def private_members():
    """Those of a model, its config and a tensor, and those that compat.py uses."""
    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    names = {name for thing in (LlamaForCausalLM(config), config, torch.zeros(1)) for name in dir(thing)}
    for node in ast.walk(ast.parse(COMPAT.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return set(filter(is_private, names))


def private_uses(source):
    """The private names of the libraries in this source: imported, reached from an import, or read off an object."""
    nodes, found, imported = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                path = list(filter(None, path))
                if path[0] in LIBRARIES:
                    imported.add(alias.asname or alias.name.partition(".")[0])
                    found.update(filter(is_private, path))
    ours = {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            on_library = text.partition(".")[0] in imported and text != NOT_THEIRS
            on_object = node.attr not in ours and node.attr in private_members()
            if on_library or on_object:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in private_members():
            found.add(node.value)
        elif isinstance(node, ast.keyword) and node.arg in private_members():
            found.add(node.arg)
    return found


def test_only_compat_uses_private_names_of_torch_and_transformers():
    files = set(PACKAGES.glob("*/src/**/*.py")) - {COMPAT, *WITHOUT_TRANSFORMERS}
    assert len(files) > 100
    uses = {str(file.relative_to(PACKAGES)): private_uses(file.read_text()) for file in files}
    assert {file: names for file, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from torch.utils._pytree import tree_map", {"_pytree"}),
        ("from transformers.masking_utils import _helper", {"_helper"}),
        ("import torch._inductor.config", {"_inductor"}),
        ("import torch.distributed as dist; dist._tools.run()", {"_tools"}),
        ("model.config._attn_implementation", {"_attn_implementation"}),
        ("getattr(model, '_no_split_modules')", {"_no_split_modules"}),
        ("cached_file(_raise_exceptions_for_missing_entries=False)", {"_raise_exceptions_for_missing_entries"}),
        ("import torch; self._modules, other._ours, torch.__version__", set()),
    ],
)
def test_each_way_to_use_a_private_name_is_found(source, expected):
    assert private_uses(source) == expected
