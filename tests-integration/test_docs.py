"""The manual, followed page by page in this process, with a tiny model in the place of SmolLM2."""

import ast
import io
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

import projects
import tiny
from rl_config import is_offline, load_config
from rl_config.keys import walk
from rl_trainer.commands.cli import app
from rl_trainer.planning.placement import place

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
PAGES = MANUAL + sorted(ROOT.glob("packages/*/README.md"))  # tests-packaging runs the packages' examples.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ |exec |\./run (?:--extra \w+ )?)?(rl (?:.*\\\n)*.*)", re.MULTILINE)
# A shell splits the words, and rl only reports them. The variables are those of the Slurm script.
SHELL = 'exec 3>&1; rl() { printf "%s\\0" "$@" >&3; printf "\\1" >&3; }; head=127.0.0.1 SLURM_NNODES=2; set -u; '


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context holds a tool's schema, letter by letter."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture
def folder(tmp_path, model, monkeypatch):
    """What a page may take for granted: config.yaml with its data and reward, a verl script and the examples."""
    monkeypatch.chdir(projects.write_project(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))  # For `rl chat`.
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace(tiny.model_path(), MODEL))
    Path("run_grpo.sh").write_text("python3 -m verl.trainer.main_ppo \\\n  algorithm.kl_ctrl.kl_coef=0 $@\n")
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copytree(model, MODEL)  # A folder wins over an id.
    return tmp_path


def follow(command, words, capsys):
    """Runs a command. One that would take a cluster, a real model or a logger's server goes as far as its plan."""
    program = typer.main.get_command(app)
    if command in ("train", "check"):
        given = program.commands[command].make_context(command, list(words)).params
        file, overrides = Path(given["config_file"]), list(given["overrides"] or [])
        config = load_config(file, overrides)
        if not place(config).inline or config.trainer.loggers or file.parts[0] == "examples":
            command, words = "plan", [str(file), *overrides, f"model.path={MODEL}"]
        else:
            words = [*words, f"trainer.steps={math.ceil(config.trainer.steps / 10)}", f"model.path={MODEL}"]
            shutil.rmtree("run", ignore_errors=True)  # Commands on config.yaml are alternatives.
    capsys.readouterr()
    assert not program.main([command, *words], "rl", standalone_mode=False)
    output = capsys.readouterr().out
    if command == "from-verl":
        load_config(yaml.safe_load(output))
    if command == "train" and config.trainer.mode == "full" and not is_offline(config):
        assert {line["error"] for line in projects.samples(Path(config.trainer.output_dir))} == {None}
    return output


@each(MANUAL)
def test_commands_and_snippets_run(page, folder, capsys):
    if "runs/a" in page.read_text():
        for name in ("a", "b"):
            projects.run_project(folder, name=f"runs/{name}")
    for name, language, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        if language == "python":
            if 'train("config.yaml"' in text:
                shutil.rmtree("run", ignore_errors=True)  # An alternative to the runs before it.
            exec(text, {})
        elif language == "json":
            assert all({"prompt", "messages"} & json.loads(line).keys() for line in text.splitlines())
        elif language == "yaml" and "kind" in (settings := yaml.safe_load(text)):
            text = settings["spec"]["entrypoint"].replace("/shared/", "")
        elif language == "yaml":
            load_config(settings)
        elif language == "sh":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        else:
            assert language in ("csv", "text")
        for line in COMMAND.findall(text):
            for words in subprocess.check_output(["bash", "-c", SHELL + line], text=True).split("\1")[:-1]:
                command, *arguments = words.split("\0")[:-1]
                output = follow(command, arguments, capsys)
        if text.startswith("$ rl"):
            assert output == text.partition("\n")[2]


@each(PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


def test_the_readme_links_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(ROOT / "README.md")
    ] == []


@each(PAGES)
def test_the_settings_named_exist(page):
    keys = dict(walk())
    sections = "|".join({key.partition(".")[0] for key in keys})
    # In the table of verl's keys, ours are the second column.
    text = re.sub(r"^\|.*?\|", "", prose(page), flags=re.MULTILINE) if page.name == "migrating.md" else prose(page)
    for name in re.findall(rf"[` ']((?:{sections})\.(?!py\b|\d)[\w.]+)[`=]", text):
        own = name.replace("critic.model", "model")
        assert any(f"{key}.".startswith(f"{own}.") for key in keys) or own.startswith("model.processor."), name


def test_the_messages_quoted_in_troubleshooting_are_the_products():
    trees = [ast.parse(file.read_text()) for file in ROOT.glob("packages/*/src/**/*.py")]
    texts = "\0".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\|(.*?)\|", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    quotes = re.findall(r'"(.*?)"', "".join(cells))
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []
