from run_fixtures import project, rl, run, snapshot  # noqa: F401
