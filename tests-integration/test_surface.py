"""What users may rely on. A line of surface.txt may be added, or gain an optional argument, and nothing else.

After such a change, run this file as a script to write surface.txt again.
"""

import dataclasses
import enum
import importlib
import inspect
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement

from rl_trainer.commands.cli import app

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = sorted((Path(__file__).parents[1] / "packages").iterdir())
MODULES = sorted(
    [folder.name.replace("-", "_") for folder in PACKAGES]
    + ["rl_controller.models", "rl_controller.ray", "rl_reward.models", "rl_trainer.algorithms"]
)


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if inspect.isclass(value) and not name.endswith(value.__name__):
        yield f"{name} = {value.__name__}"
    elif not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif dataclasses.is_dataclass(value) and name.startswith("rl_config."):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    else:
        own_constructor = "__init__" in vars(value) and not getattr(value, "_is_protocol", False)
        # Users are given such an object, and don't build one.
        private = own_constructor and any(argument.startswith("_") for argument in inspect.signature(value).parameters)
        yield name + (signature(value) if own_constructor and not private else "")
        for member in sorted(member for member in vars(value) if not member.startswith("_")):
            if inspect.isroutine(method := getattr(value, member, None)):
                yield f"{name}.{member}{signature(method)}"
            elif isinstance(method, property):
                yield f"{name}.{member}"


def surface():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        lines.append(" ".join(["rl", name, *(parameter.opts[0] for parameter in command.params)]))
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text()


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
    PINNED.write_text(surface())
