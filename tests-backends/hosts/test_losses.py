"""FSDP2 on three hosts, of which one is cut off or killed, against an unbroken run in one process."""

import contextlib
import time

from projects import run_project
from ray_hosts import BY_GRADIENT, assert_same_training

TIMEOUT = 8
RUN = [*BY_GRADIENT, "trainer.steps=6", "trainer.save_every=2"]
ON_THREE = [*RUN, "actor.devices=3", f"cluster.timeout_seconds={TIMEOUT}"]


def test_after_a_cut_link_and_after_a_killed_host_the_run_ends_by_itself(cluster, project):
    with cluster.training(project, *ON_THREE, "cluster.wait_seconds=120") as run:
        with contextlib.ExitStack() as fault:
            with run.paused_after(3):
                # Both still reach the head, so Ray notices nothing.
                *_, one, other = cluster.working()
                fault.enter_context(cluster.network.cut(one, other))
            began = time.monotonic()
            run.until(rf"cluster.timeout_seconds.*{one.name} .* and {other.name} .* can't reach each other")
            print(f"Noticed after {time.monotonic() - began:.0f} s")
            assert time.monotonic() - began < TIMEOUT + 20
            run.until("Restart 1 of 2.*after step 2")

        with run.paused_after(5):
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
    run_project(project, *RUN, name="unbroken")
    assert_same_training(project / "run", project / "unbroken")


def test_a_link_that_stays_cut_ends_the_run(cluster, project):
    """The host that is cut off only samples, and none is spare."""
    head, *_, last = cluster.hosts
    layout = [*ON_THREE, "cluster.colocate=false", "rollout.devices=1", "cluster.wait_seconds=1"]
    try:
        with cluster.training(project, *layout) as run, contextlib.ExitStack() as fault:
            with run.paused_after(2):
                fault.enter_context(cluster.network.cut(head, last))
            began = time.monotonic()
            said = run.ends_with(1)
            print(f"Ended after {time.monotonic() - began:.0f} s")
            assert time.monotonic() - began < TIMEOUT + 60
    finally:
        last.kill()
        last.boot()
        cluster.start_ray(last)
    assert "host4 (10.77.0.4) doesn't answer" in said
    assert "Traceback" not in said
    assert said.splitlines()[-1].startswith("error: The cluster wasn't whole again within 1 s (cluster.wait_seconds)")
    assert (project / "run" / "checkpoints" / "step-000002").is_dir()
