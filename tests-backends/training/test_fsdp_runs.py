"""Whole runs of the fsdp engine on Ray, against the same runs inline."""

import functools
import shutil

import pytest
import torch

import tiny
from projects import run_project, weights, write_project
from rl_controller.ray import start_ray

pytestmark = pytest.mark.fsdp

# With an epsilon this large Adam moves each weight by its gradient, so the exported model shows the gradient.
GRADIENT_STEP = ["trainer.steps=1", "actor.optimizer={lr: 1e6, eps: 1e6, max_grad_norm: null}"]
# A smaller epsilon would turn the rounding of gradients near 0 into whole steps.
STEADY = ["trainer.steps=3", "trainer.prompts_per_step=3", "actor.optimizer={lr: 1e-2, eps: 1e-2}"]
STEADY += ["algorithm.kl_coef=0.1", "trainer.eval_every=1"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with start_ray():
        yield write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def run(project):
    return functools.partial(run_project, project)


@pytest.fixture(scope="module")
def gradient(project, run):
    """Trains on one saved batch, and returns its gradient."""
    run("trainer.mode=rollout_only", "trainer.steps=1", name="sampled")

    @functools.cache
    def of(overrides):
        replay = ["trainer.mode=train_only", f"trainer.replay={project / 'sampled'}"]
        run(*replay, *GRADIENT_STEP, *overrides.split(), name=f"replay {overrides}")
        return weights(tiny.model_path()) - weights(project / f"replay {overrides}" / "model")

    return of


@pytest.fixture(scope="module")
def assert_like_inline(project, run):
    wanted = run(*STEADY, name="inline")

    def check(history, name):
        assert history == [pytest.approx(line, abs=1e-4) for line in wanted]
        torch.testing.assert_close(*(weights(project / n / "model") for n in (name, "inline")), atol=1e-5, rtol=0)

    # Were the samplers left with old weights, the gap would be far larger than this.
    assert max(line["rollout/logprob_gap"] for line in wanted[1:]) < 1e-5 < 1e-3 < wanted[-1]["actor/kl"]
    return check


@pytest.mark.parametrize(
    "overrides",
    [
        "actor.devices=3",
        *(
            pytest.param(overrides, marks=pytest.mark.variant)
            for overrides in ("cluster.executor=ray", "actor.devices=2", "actor.devices=2 actor.parallel.sequence=2")
        ),
    ],
)
def test_one_saved_batch_gives_the_inline_gradient(gradient, overrides):
    wanted = gradient("cluster.executor=inline")
    assert wanted.abs().max() > 0.01
    assert (gradient(overrides) - wanted).abs().max() < 1e-4 * wanted.abs().max()


def test_a_checkpoint_from_2_ranks_resumes_on_1_and_on_3(project, run, assert_like_inline):
    run(*STEADY, "actor.devices=2", "trainer.steps=1", name="on 1")
    shutil.copytree(project / "on 1", project / "on 3")
    assert_like_inline(run(*STEADY, name="on 1"), "on 1")
    assert_like_inline(run(*STEADY, "actor.devices=3", "rollout.devices=2", name="on 3"), "on 3")


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("cluster.colocate=false rollout.devices=2", marks=pytest.mark.variant),
        "actor.devices=2 rollout.devices=3 actor.offload_weights=true actor.offload_optimizer=true",
    ],
)
def test_replicas_on_other_devices_follow_the_actor(run, assert_like_inline, overrides):
    assert_like_inline(run(*STEADY, *overrides.split(), name=overrides), overrides)
