"""What users may rely on: what the manual and the examples show. surface.txt pins it.

A line of that file may be added, or gain an optional argument. Any other change breaks users' programs, and needs an
upgrade step in CHANGELOG.md. To write the file again, run this one as a script.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement

from rl_config import MegatronOptions
from rl_config.keys import is_section, walk
from rl_trainer.commands.cli import app

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = sorted((ROOT / "packages").iterdir())
MODULES = sorted(
    [folder.name.replace("-", "_") for folder in PACKAGES]
    + ["rl_controller.models", "rl_controller.ray", "rl_reward.models", "rl_trainer.algorithms"]
)
FOR_DEVELOPERS = {"architecture.md", "development.md"}
PAGES = [
    ROOT / "README.md",
    *sorted(page for page in ROOT.glob("docs/*.md") if page.name not in FOR_DEVELOPERS),
    *sorted(ROOT.glob("examples/*/README.md")),
    *sorted(ROOT.glob("packages/*/README.md")),
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@functools.cache
def programs():
    """The Python that users are shown, as (file, syntax tree)."""
    found = [(file, file.read_text()) for file in sorted(ROOT.glob("examples/**/*.py"))]
    for page in PAGES:
        found += [(page, text) for language, text in FENCE.findall(page.read_text()) if language in ("python", "py")]
    return [(file, ast.parse(text)) for file, text in found]


@functools.cache
def imports():
    """Each (file, module, name) that those programs import from our packages. A plain `import` has no name."""
    found = []
    for file, tree in programs():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("rl_"):
                found += [(file, node.module, alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                found += [(file, alias.name, None) for alias in node.names if alias.name.startswith("rl_")]
    return found


def inline_code(*pages):
    """What the pages' prose has between backticks, one piece a line."""
    return "\n".join(code for page in pages for code in re.findall("`([^`]+)`", FENCE.sub("", page.read_text())))


@functools.cache
def all_code():
    """The programs without their strings and comments, and the inline code of every page."""
    nodes = [node for _, tree in programs() for node in ast.walk(tree)]
    attributes = [f"{getattr(node.value, 'id', '')}.{node.attr}" for node in nodes if isinstance(node, ast.Attribute)]
    return "\n".join([*attributes, inline_code(*PAGES)])


@functools.cache
def readme_code(module):
    return inline_code(ROOT / "packages" / module.partition(".")[0].replace("_", "-") / "README.md")


def is_listed(module, name):
    """Whether the README of the module's package names it alone, as its tables do."""
    return bool(re.search(rf"^(await )?@?{name}($|[(.])", readme_code(module), re.MULTILINE))


def is_shown(module, name):
    if any(found[1:] == (module, name) for found in imports()) or is_listed(module, name):
        return True
    patterns = [rf"\b{module}\.{name}\b", rf"^{name}\("]
    if inspect.isclass(getattr(importlib.import_module(module), name)):
        patterns += [rf"^{name}\b", rf"^{name.lower()}\.\w+\("]  # `Engine`, or `engine.export(...)`.
    return bool(re.search("|".join(patterns), all_code(), re.MULTILINE))


def is_member_shown(module, member):
    return bool(re.search(rf"\.{member}\b", all_code())) or is_listed(module, member)


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<(?:class|function) '?(?:[\w<>]+\.)*(\w+)[^>]*>", r"\1", text)  # No module path or address.


def is_unexported(cls):
    """Whether it is a class of ours that users get only through another object, as `session.actor` is."""
    is_ours = inspect.isclass(cls) and cls.__module__.startswith("rl_")
    return is_ours and not any(cls.__name__ in importlib.import_module(module).__all__ for module in MODULES)


def unexported_result(function):
    """The class that a function returns, if that is unexported. It may be imported only for type checking."""
    name = getattr(annotation := function.__annotations__.get("return"), "__name__", annotation)
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(function)))):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            cls = getattr(importlib.import_module(node.module), name)
            return cls if is_unexported(cls) else None
    return None


def members(module, name, cls):
    """The lines for those methods and properties of a class that are shown."""
    classes = [cls, *filter(is_unexported, cls.__mro__[1:])]
    for member in sorted({member for base in classes for member in vars(base) if not member.startswith("__")}):
        if not is_member_shown(module, member):
            continue
        value = getattr(cls, member, None)
        if inspect.isroutine(value) and not isinstance(value, functools.cached_property):
            yield f"{name}.{member}{signature(value)}"
        elif isinstance(value, property | functools.cached_property):
            yield f"{name}.{member}"
            if isinstance(value, property) and (result := unexported_result(value.fget)):
                yield from members(module, f"{name}.{member}", result)


def describe(module, short_name):
    name, value = f"{module}.{short_name}", getattr(importlib.import_module(module), short_name)
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    elif value.__name__ != short_name:
        yield f"{name} = {value.__name__}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif dataclasses.is_dataclass(value) and module == "rl_config":
        yield name  # Its fields are pinned as keys.
    else:
        has_constructor = "__init__" in vars(value) and not getattr(value, "_is_protocol", False)
        is_built = any(
            isinstance(node, ast.Call) and getattr(node.func, "id", None) == short_name
            for _, tree in programs()
            for node in ast.walk(tree)
        )
        is_built = is_built or re.search(rf"\b{short_name}\(", all_code())
        if has_constructor and is_built:
            yield name + signature(value)
        else:
            yield name
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            yield from (f"{name}.{field.name}" for field in fields if is_member_shown(module, field.name))
        yield from members(module, name, value)


def python_names():
    for module in MODULES:
        for name in importlib.import_module(module).__all__:
            if is_shown(module, name):
                yield from describe(module, name)


def commands():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [(one.metavar or one.name).upper() for one in command.params if one.param_type_name == "argument"]
        flags = [one.opts[0] for one in command.params if one.param_type_name == "option" and one.opts[0] in manual]
        if f"rl {name}" in manual:
            yield " ".join(["rl", name, *arguments, *flags])


def config_keys():
    yield from (f"key {key}" for key, setting in walk() if not is_section(setting.hint))
    yield from (f"key {key} (megatron)" for key, _ in walk(MegatronOptions, "actor.options"))


def surface():
    return [*commands(), *config_keys(), *python_names()]


def test_what_is_pinned_still_exists_and_is_shown():
    current = surface()
    assert [line for line in PINNED.read_text().splitlines() if line not in current] == []


def test_what_is_shown_is_pinned():
    pinned = PINNED.read_text().splitlines()
    assert [line for line in surface() if line not in pinned] == []


def test_the_manual_and_the_examples_import_only_public_names():
    def is_public(module, name):
        exported = importlib.import_module(module).__all__ if module in MODULES else None
        return exported is not None and (name is None or name in exported or f"{module}.{name}" in MODULES)

    assert imports()
    assert [(file, module, name) for file, module, name in imports() if not is_public(module, name)] == []


@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_each_package_is_typed_and_bounds_its_siblings(folder):
    def project(path):
        return tomllib.loads((path / "pyproject.toml").read_text())["project"]

    assert (folder / "src" / folder.name.replace("-", "_") / "py.typed").is_file()
    for requirement in map(Requirement, project(folder)["dependencies"]):
        if requirement.name.startswith("rl-"):
            assert {clause.operator for clause in requirement.specifier} == {">=", "<"}
            assert project(folder.with_name(requirement.name))["version"] in requirement.specifier


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
