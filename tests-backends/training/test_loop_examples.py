"""The loops of examples/loops, inline, on two Ray ranks, and after a kill."""

import pytest

import loop_examples
from projects import run_project, write_project
from rl_controller.ray import start_ray
from rl_trainer import TrainingError

pytestmark = pytest.mark.fsdp


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with start_ray():
        yield write_project(tmp_path_factory.mktemp("project"))


@pytest.mark.parametrize("example", loop_examples.NAMES)
def test_the_losses_are_the_same_inline_on_two_ranks_and_after_a_kill(project, example):
    inline = loop_examples.losses(example, project, f"{example}-inline")
    on_two = loop_examples.losses(example, project, f"{example}-ranks", "actor.devices=2")
    assert on_two == pytest.approx(inline, rel=1e-4, abs=1e-6)
    loop_examples.kill(example, project, f"{example}-killed")
    assert loop_examples.losses(example, project, f"{example}-killed") == inline


def test_sampling_before_publish_is_refused_also_where_the_sampler_has_its_own_device(project):
    def loop(session):
        for step in session.steps():
            session.actor.update(session.sample(step), lambda outputs, batch: (outputs.logprobs.sum(), {}))
            session.sample(step, ["again"])

    with pytest.raises(TrainingError, match=r"session\.publish\(\)"):
        run_project(project, "cluster.colocate=false", "data.val=[]", name="early", loop=loop)
