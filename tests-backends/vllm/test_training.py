"""Whole runs that sample and score on real vLLM. Starting it is slow, so each run shows several things."""

import asyncio
import json
import math
import os
import socket

import psutil
import pytest

import loop_examples
import tiny
import vllm_server
from new_weights import assert_opened_sampler_follows
from projects import assert_rewards, judge, reward_model, run_project, samples, set_reward, write_project
from rl_config import ConfigError, RolloutConfig
from rl_controller.ray import start_ray

# Each step has the same prompts, which are longer than a block of the prefix cache, and moves the weights far.
HARSH = ["trainer.steps=3", "trainer.prompts_per_step=6", "actor.optimizer.lr=2e-2", "rollout.temperature=0.8"]
HARSH += [f"data.system_prompt={'a long opening, ' * 9}", "data.val=[]"]
VLLM = "rollout.backend=vllm"
# Routes that missed their tokens or layers would open a gap between sampler and trainer.
ROUTES = "algorithm.routing_replay=sampler"


@pytest.fixture(scope="module", autouse=True)
def ray():
    with start_ray():
        yield


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def assert_follows(history):
    assert len(history) == 3
    assert all(line["actor/grad_norm"] > 0 and 0 < line["rollout/logprob_gap"] < 1e-4 for line in history)


def test_colocated_with_lora_several_turns_a_reward_model_and_a_judge(project):
    direct, (asking, verdict) = reward_model(project / "critic"), judge(tiny.model_path("qwen3"))
    judging = {"path": tiny.model_path("qwen3"), "backend": "vllm", "judge": asking}
    set_reward(project, models=[{"path": "./critic", "backend": "vllm"}, judging])
    (project / "game.py").write_text(
        "class Game:\n    def reset(self, **row): ...\n    def step(self, text): return 'go on', 0.0, False\n"
    )
    # With more stop ids, most episodes have several turns.
    policy = tiny.save_model(project / "policy", eos_token_id=[tiny.EOS, *range(30, 40)])
    settings = [f"model.path={policy}", "model.lora.rank=4", f"rollout.environment={project}/game.py:Game"]
    assert_follows(run_project(project, *HARSH, VLLM, *settings, "rollout.max_new_tokens=40"))
    assert any(len(line.get("messages", [])) > 2 for line in samples(project / "run"))
    assert_rewards(samples(project / "run"), direct, verdict)


def test_separate_from_megatron_and_a_replica_killed_in_mid_step_loses_no_prompt(project, caplog):
    """No sleep empties this replica's prefix cache, so this is the run that fails if a sync doesn't."""
    driver = os.getpid()

    def killing(completion, answer):
        """The first score of step 2 kills the engine, while other samples are still waiting for it."""
        mark = project / "killed"
        if (project / "run" / "samples").exists() and not mark.exists():
            mark.touch()
            family = psutil.Process(driver).children(recursive=True)
            # The engine is a fork of the replica's actor, and keeps Ray's name for it.
            (engine,) = [one for one in family if all(x.name().startswith("ray::") for x in (one, one.parent()))]
            engine.kill()
        return len(set(completion))

    settings = ["actor.backend=megatron", "cluster.colocate=false", "rollout.options.max_num_seqs=2"]
    settings += [f"model.path={tiny.model_path('glm')}", ROUTES]
    assert_follows(run_project(project, *HARSH, VLLM, *settings, rewards=killing))
    assert "Replica 0 of rollout is down" in caplog.text
    assert "Restart 1" not in caplog.text
    assert sorted(line["answer"] for line in samples(project / "run")) == sorted("012345" * 12)


@pytest.mark.variant
def test_latent_attention_follows_megatrons_lora_through_sleeps(project):
    """vLLM derives matrices from the latents' weights, and a sync leaves out the routers' bias."""
    # vLLM gives the latents' norms this epsilon too, and transformers always 1e-6.
    policy = tiny.save_model(project / "policy", "deepseek", rms_norm_eps=1e-6)
    layout = ["actor.backend=megatron", "actor.devices=2", "actor.parallel.expert=2", "rollout.devices=1"]
    assert_follows(run_project(project, *HARSH, VLLM, ROUTES, *layout, f"model.path={policy}", "model.lora.rank=4"))


@pytest.mark.variant
def test_tensor_2_from_veomni_with_one_device_shared_and_one_apart(project):
    layout = ["actor.backend=veomni", "rollout.devices=2", "rollout.parallel.tensor=2"]
    assert_follows(run_project(project, *HARSH, ROUTES, *layout, f"model.path={tiny.model_path('qwen3-moe')}"))


@pytest.mark.variant
def test_a_standalone_reward_model_at_pipeline_2_and_data_2_gives_the_scores_of_transformers(project):
    direct, layout = reward_model(project / "critic"), {"devices": 4, "parallel": {"pipeline": 2, "data": 2}}
    set_reward(project, models=[{"path": "./critic", "backend": "vllm", **layout}])
    run_project(project, "data.val=[]")
    assert_rewards(samples(project / "run"), direct)


def test_against_vllm_serve(project):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
    with pytest.raises(ConfigError, match=closed):
        run_project(project, "rollout.backend=external", f"rollout.urls={closed}")

    with vllm_server.serving(tiny.model_path()) as url:
        external = ["rollout.backend=external", f"rollout.urls={url}"]
        run_project(project, *HARSH, *external, "trainer.mode=rollout_only", name="sampled")
        replay = ["trainer.mode=train_only", f"trainer.replay={project / 'sampled'}"]
        assert run_project(project, *HARSH, *replay, name="replayed")[0]["rollout/logprob_gap"] < 1e-4
        asking, verdict = judge(tiny.model_path())
        judged = f"reward={json.dumps({'functions': [], 'services': [{'url': f'{url}/v1', 'judge': asking}]})}"
        run_project(project, judged, "data.val=[]", "trainer.steps=1", name="judged")
        assert_rewards(samples(project / "judged"), verdict)
        # The second run finds the first one's weights on the server.
        for name in ("first", "second"):
            assert_follows(run_project(project, *HARSH, *external, name=name))
        opened = RolloutConfig(backend="external", urls=[url])
        asyncio.run(assert_opened_sampler_follows(tiny.model_path(), opened, project / "weights"))
        with pytest.raises(ConfigError, match=url):
            run_project(project, *external, f"model.path={tiny.model_path('qwen3')}")
    assert not (project / "first" / ".weights").exists()


def test_a_loop_of_the_users_runs_on_megatron_with_vllm(project):
    on_megatron = ["actor.backend=megatron", "actor.devices=2", "actor.parallel.tensor=2"]
    losses = loop_examples.losses("online_dpo", project, "run", *on_megatron, VLLM, "rollout.devices=1")
    # The samplers draw differently, so only this is known: at first the actor is the reference.
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert all(norm > 0 for norm in losses[1::2])
