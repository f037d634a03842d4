"""Every check. `./run nox` runs them all, and `./run nox -s NAME` runs one."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

PACKAGES = ["rl-config", "rl-controller", "rl-engines", "rl-rollout", "rl-reward", "rl-trainer"]


def sync(session, *selection):
    """Makes the session's environment hold exactly `selection`, at the workspace's versions."""
    place = {"UV_PROJECT_ENVIRONMENT": session.virtualenv.location}
    session.run_install("uv", "sync", "--quiet", "--no-default-groups", *selection, env=place)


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
        # Tiny models gain nothing from threads, so the cores go to processes.
        options = ["-q", "--numprocesses", "2", *session.posargs]
        session.run("pytest", f"packages/{package}", *options, env={"OMP_NUM_THREADS": "1"})


for name in PACKAGES:
    package_session(name)


@nox.session(python=False)
def integration(session):
    """The packages together: the command, the examples and a real model."""
    session.run("pytest", "-q", "tests-integration", *session.posargs)
