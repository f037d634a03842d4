"""FSDP2 on three hosts, of which one is cut off, killed or slow, against an unbroken run in one process."""

import contextlib
import time

import pytest

from projects import run_project
from ray_hosts import BY_GRADIENT, assert_same_training

TIMEOUT = 8
RUN = [*BY_GRADIENT, "trainer.steps=8", "trainer.save_every=2"]
ON_THREE = [*RUN, "actor.devices=3", f"cluster.timeout_seconds={TIMEOUT}"]


@pytest.fixture(scope="module")
def unbroken(cluster):
    project = cluster.new_project()
    run_project(project, *RUN)
    return project / "run"


@contextlib.contextmanager
def after_step(run, step):
    """The driver stands still inside, so that the run can't end before the fault."""
    run.until(rf"^step +{step}\b")
    (driver,) = run.process.children()
    driver.suspend()
    yield
    driver.resume()
    run.process.resume()  # nsenter stops when its child does.


def test_after_a_cut_link_and_after_a_killed_host_the_run_ends_by_itself(cluster, project, unbroken):
    with cluster.training(project, *ON_THREE) as run:
        with contextlib.ExitStack() as fault:
            with after_step(run, 3):
                # Both still reach the head, so Ray notices nothing.
                *_, one, other = cluster.working()
                fault.enter_context(cluster.network.cut(one, other))
            began = time.monotonic()
            run.until(rf"cluster.timeout_seconds.*{one.name} .* and {other.name} .* can't reach each other")
            assert time.monotonic() - began < TIMEOUT + 20
            run.until("Restart 1 of 2.*after step 2")

        with after_step(run, 5):
            victim = cluster.working()[-1]
            victim.kill()
        try:
            run.until(rf"{victim.name} .* doesn't answer")
            run.until("Restart 2 of 2.*after step 4")
            # The fourth host takes its place.
            assert "Traceback" not in run.ends_with(0)
        finally:
            victim.boot()
            cluster.start_ray(victim)
    assert_same_training(project / "run", unbroken)


def test_a_link_that_stays_cut_ends_the_run_which_then_resumes_with_50_ms_of_delay(cluster, project, unbroken):
    """The sampler has a host of its own, so none is spare."""
    layout = [*ON_THREE, "cluster.colocate=false", "rollout.devices=1", "cluster.wait_seconds=1"]
    with cluster.training(project, *layout) as run, contextlib.ExitStack() as fault:
        with after_step(run, 6):
            fault.enter_context(cluster.network.cut(cluster.hosts[0], cluster.hosts[3]))
        began = time.monotonic()
        said = run.ends_with(1)
        assert time.monotonic() - began < TIMEOUT + 60
    assert "host4 (10.77.0.4) doesn't answer" in said
    assert "Traceback" not in said
    assert said.splitlines()[-1].startswith("error: The cluster wasn't whole again within 1 s (cluster.wait_seconds)")

    cluster.hosts[3].kill()
    cluster.hosts[3].boot()
    cluster.start_ray(cluster.hosts[3])
    with cluster.network.delay(cluster.hosts[1], 50), cluster.training(project, *layout) as run:
        assert "Restart" not in run.ends_with(0)
    assert_same_training(project / "run", unbroken)
