"""Whole runs that replay the sampler's routes, and what that does to the gap in bfloat16."""

import asyncio

import pytest
import torch

import tiny
from projects import samples, weights
from rl_config import ConfigError
from rl_engines import FsdpEngine
from route_gaps import gaps_in_bfloat16, save_mixture
from sampling import sampler_for

GAME = "class Game:\n    def reset(self, **row): ...\n    def step(self, text): return 'go on', 0.0, False\n"
REPLAY = "algorithm.routing_replay=sampler"


def test_the_gap_in_bfloat16_is_smaller_with_the_local_samplers_routes(tmp_path):
    path = save_mixture(tmp_path)
    free, replayed = asyncio.run(gaps_in_bfloat16(path, sampler_for(path, "bfloat16", routes=True)))
    assert 0 < replayed < 0.8 * free


def test_episodes_keep_their_routes_through_saved_batches_and_only_the_policy_takes_them(run, project, monkeypatch):
    (project / "game.py").write_text(GAME)
    policy = tiny.save_model(project / "policy", "qwen3-moe", eos_token_id=[tiny.EOS, *range(30, 40)])
    settings = [f"model.path={policy}", f"rollout.environment={project}/game.py:Game", "rollout.max_new_tokens=40"]
    settings += ["data.val=[]", "actor.optimizer.lr=3e-2", "algorithm.updates_per_step=2"]
    run(*settings, REPLAY, "trainer.mode=rollout_only", name="sampled")
    assert any(len(line.get("messages", [])) > 2 for line in samples(project / "sampled"))

    calls, call = [], FsdpEngine._call

    def noting(engine, batch, *arguments):
        calls.append((engine, "prompt_routes" in batch))
        return call(engine, batch, *arguments)

    monkeypatch.setattr(FsdpEngine, "_call", noting)
    saved = [*settings, "trainer.mode=train_only", f"trainer.replay={project / 'sampled'}", "trainer.steps=1"]
    run(*saved, name="free")
    assert not any(routed for _, routed in calls)
    assert run(*saved, REPLAY, name="saved")[0]["rollout/logprob_gap"] < 1e-5
    run(*settings, REPLAY, "trainer.steps=1", name="fresh")
    # In float32 the trainer chooses as the sampler does, but for its second update, after the routers have moved.
    free, replayed, fresh = (weights(project / name / "model") for name in ("free", "saved", "fresh"))
    assert torch.equal(replayed, fresh)
    assert (replayed - free).abs().max() > 1e-2

    calls.clear()
    run(*saved, REPLAY, "algorithm.name=ppo", "algorithm.kl_coef=0.1", name="ppo")
    assert sorted(routed for _, routed in set(calls)) == [False, False, True]


def test_batches_without_routes_and_models_without_experts_are_refused(run, project):
    settings = [f"model.path={tiny.model_path('qwen3-moe')}", "trainer.steps=1", "data.val=[]"]
    run(*settings, "trainer.mode=rollout_only", name="sampled")
    with pytest.raises(ConfigError, match=r"trainer\.replay has no routes"):
        run(*settings, REPLAY, "trainer.mode=train_only", f"trainer.replay={project / 'sampled'}")
    with pytest.raises(ConfigError, match=r"routing_replay .* no experts"):
        run(REPLAY, "trainer.mode=rollout_only")
