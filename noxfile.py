"""Every check. `./run nox` runs them all but `hosts`, `variants`, `lowest` and `gpu`; `-s NAME` runs one."""

import contextlib
import os
import signal
import sysconfig
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
# A shell's background job ignores Ctrl-C, and so would the programs that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Compiling what gets imported, once, is quicker than compiling all of torch, or our own source in every process.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

PACKAGES = ["rl-config", "rl-controller", "rl-engines", "rl-rollout", "rl-reward", "rl-trainer"]
EXAMPLES = "tests-integration/test_examples.py"
# For an install without the workspace's pins, but with its date.
UNLOCKED = ["--quiet", "--no-config", "--exclude-newer", nox.project.load_toml()["tool"]["uv"]["exclude-newer"]]


def sync(session, *selection, location=None):
    """Makes the session's environment, or the one given, hold exactly `selection`, at the workspace's versions."""
    location = Path(location or session.virtualenv.location)
    place = {"UV_PROJECT_ENVIRONMENT": str(location)}
    session.run_install("uv", "sync", "--quiet", "--no-default-groups", "--no-compile-bytecode", *selection, env=place)
    borrow_bytecode(next(location.glob("lib/*/site-packages")))


def borrow_bytecode(target):
    """Links what `./run` has compiled. Python checks each file against its source, so a wrong one is only unused."""
    source = Path(sysconfig.get_path("purelib"))
    for folder in source.rglob("__pycache__"):
        if (own := target / folder.relative_to(source)).parent.is_dir() and not own.exists():
            own.mkdir()
            for file in folder.iterdir():
                # Whatever can't be linked, as across file systems, is compiled when it is imported.
                with contextlib.suppress(OSError):
                    os.link(file, own / file.name)


def run_in_parallel(session, *selection, dist="worksteal"):
    """Small models gain little from threads, so the cores go to processes."""
    options = ["-q", "--numprocesses", "2", "--dist", dist, *session.posargs]
    session.run("pytest", *selection, *options, env={"OMP_NUM_THREADS": "1"})


# These need the whole workspace, so they use the environment that `./run` has just brought up to date.
@nox.session(python=False)
def lint(session):
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(python=False)
def types(session):
    session.run("mypy")


@nox.session(python=False)
def layers(session):
    session.run("lint-imports")


def package_session(package):
    @nox.session(name=package)
    def tests(session):
        """One package's tests, with only that package and what it declares installed."""
        extras = ["--extra", "models"] if package == "rl-controller" else []
        sync(session, "--package", package, "--group", "test", *extras)
        run_in_parallel(session, f"packages/{package}")


for name in PACKAGES:
    package_session(name)


@nox.session(python=False)
def ray(session):
    """The controller, placement and faults, on real Ray clusters on this machine."""
    session.run("pytest", "-q", "tests-backends/on_ray", *session.posargs, env={"OMP_NUM_THREADS": "1"})


def engine_session(backend, marks, extra=True):
    @nox.session(name=backend, python=None if extra else False)
    def tests(session):
        """One engine on real ranks: the contract that all engines keep, and whole runs on Ray."""
        if extra:
            sync(session, "--group", "dev", "--extra", backend)
        # Apart, because the first forks its ranks, which torch can't do once a process has trained.
        for folder in ("engines", "training"):
            run_in_parallel(session, f"tests-backends/{folder}", "-m", f"{marks} and not variant")


engine_session("fsdp", "not megatron and not veomni", extra=False)
engine_session("megatron", "megatron")
engine_session("veomni", "veomni")


@nox.session
def vllm(session):
    """Real vLLM replicas and a real `vllm serve`, fed by each engine."""
    sync(session, "--group", "dev", "--all-extras")
    run_in_parallel(session, "tests-backends/vllm", "-m", "not variant", dist="loadgroup")


@nox.session(default=False)
def variants(session):
    """Further layouts and models of the whole runs on Ray, for which the other sessions have no time."""
    sync(session, "--group", "dev", "--all-extras")
    for folder in ("training", "vllm"):
        run_in_parallel(session, f"tests-backends/{folder}", "-m", "variant", dist="loadgroup")


@nox.session(default=False, python=False)
def hosts(session):
    """Runs across several hosts, which are network namespaces, and the loss of one. It needs root, or sudo."""
    # That of the session vllm, where all that these tests import has been compiled.
    environment = Path(".nox", "vllm").absolute()
    sync(session, "--group", "dev", "--all-extras", location=environment)
    as_root = ["sudo", "--preserve-env"] if os.geteuid() else []
    variables = [f"PATH={environment / 'bin'}:{os.environ['PATH']}", "OMP_NUM_THREADS=1"]
    session.run(*as_root, "env", *variables, "pytest", "-q", "tests-backends/hosts", *session.posargs)


@nox.session(name="reasoning-gym")
def reasoning_gym(session):
    """reasoning-gym's tasks as data, and its scorers."""
    sync(session, "--package", "rl-trainer", "--group", "test", "--extra", "reasoning-gym")
    run_in_parallel(session, "tests-backends/reasoning_gym_tasks")


def library_session(library, *requirements):
    @nox.session(name=library)
    def tests(session):
        """One environment library's adapter, against the library itself."""
        sync(session, "--package", "rl-trainer", "--group", "test", "--extra", library)
        if requirements:
            session.install(*UNLOCKED, *requirements)
        run_in_parallel(session, f"tests-backends/libraries/test_{library}.py")


library_session("mcp")
# These two aren't in the lock, because their pins clash with each other's and with the workspace's.
library_session("openenv", "openenv==0.10.0")
library_session("verifiers", "--editable", "packages/rl-rollout[verifiers]")


@nox.session(python=False)
def packaging(session):
    """Wheels and a git URL installed outside the checkout, and each package's README with that package alone."""
    run_in_parallel(session, "tests-packaging")


@nox.session(default=False, reuse_venv=False)
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def lowest(session, package):
    """One package's tests on the lowest versions that it declares. The backends each allow only one release."""
    extras = {"rl-controller": "[models,vision]", "rl-trainer": "[mlflow,tensorboard,vision,wandb]"}.get(package, "")
    session.install(*UNLOCKED, "--resolution", "lowest-direct", "--editable", f"packages/{package}{extras}")
    # The test tools come after, at their newest, and may not raise anything.
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text(session.run("uv", "pip", "freeze", "--quiet", "--exclude-editable", silent=True))
    session.install(*UNLOCKED, "--constraints", pins, "--group", f"packages/{package}/pyproject.toml:test")
    run_in_parallel(session, f"packages/{package}")


@nox.session(default=False)
def gpu(session):
    """What only GPUs can show. It needs two, and fails without."""
    sync(session, "--group", "dev", "--all-extras")
    session.run("pytest", "-q", "tests-backends/gpu", *session.posargs)
    for tests in ("packages/rl-engines", "packages/rl-rollout"):
        session.run("pytest", "-q", tests, *session.posargs)


@nox.session(python=False)
def integration(session):
    """The packages together: the command, whole runs of a tiny model, and the manual."""
    run_in_parallel(session, "tests-integration", "--ignore", EXAMPLES)


@nox.session(python=False)
def examples(session):
    """The examples on a real model. They take minutes, and so can run beside the rest of tests-integration."""
    run_in_parallel(session, EXAMPLES)
