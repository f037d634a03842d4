"""Whole PPO runs on a tiny model."""

import statistics

import pytest
import torch

import tiny
from projects import weights
from rl_config import ConfigError
from rl_engines import FsdpEngine
from rl_engines.value_head import initial_value_head
from rl_trainer.sampling.experience import Experience

PPO = ["algorithm.name=ppo", "data.val=[]"]


def test_both_gradients_are_plain_ppos_with_the_kl_in_the_reward(run, project, monkeypatch):
    """At step 2, where the policy has left the reference. The critic's rate is 0, so it is still the initial one."""
    settings = [*PPO, "algorithm={kl_coef: 0.3, kl_in: reward, gamma: 0.9, gae_lambda: 0.8}", "critic.optimizer.lr=0"]
    settings += ["actor.optimizer.lr=1e-2", "rollout.temperature=0.7"]
    run(*settings, "trainer.steps=1")
    policy, initial = tiny.reference(project / "run" / "model"), tiny.reference(tiny.model_path())
    episodes, gradients, of, step = [], [], Experience.of, FsdpEngine.optimizer_step
    monkeypatch.setattr(Experience, "of", lambda given: (episodes.extend(given), of(given))[1])
    monkeypatch.setattr(
        FsdpEngine,
        "optimizer_step",
        lambda self, lr: (gradients.append(dict(self.named_gradients())), step(self, lr))[1],
    )
    metrics = run(*settings)[-1]

    head = {name: weight.requires_grad_() for name, weight in initial_value_head(32).items()}
    logprobs, values, advantages, kls = [], [], [], []
    for episode in episodes:
        prompt, response = episode.trajectories[0].prompt_ids, episode.trajectories[0].response_ids
        logprobs.append(tiny.logprobs(policy, prompt, response, 0.7))
        hidden = initial.model(torch.tensor([prompt + response]))[0][0, len(prompt) - 1 : -1]
        values.append(hidden @ head["score.weight"][0] + head["score.bias"])
        kls.append((logprobs[-1] - tiny.logprobs(initial, prompt, response, 0.7)).tolist())
        rewards, known, own = [-0.3 * kl for kl in kls[-1]], [*values[-1].tolist(), 0], [0]
        rewards[-1] += episode.score.reward
        for at in reversed(range(len(response))):
            own.insert(0, rewards[at] + 0.9 * known[at + 1] - known[at] + 0.9 * 0.8 * own[0])
        advantages += own[:-1]
    logprobs, values, advantages = torch.cat(logprobs), torch.cat(values), torch.tensor(advantages)
    (0.5 * (values - (values.detach() + advantages)).square().mean()).backward()
    (-(advantages - advantages.mean()) / advantages.std() * logprobs).mean().backward()

    wanted = [dict(initial.named_parameters()) | head, dict(policy.named_parameters())]
    torch.testing.assert_close(gradients, [{n: w.grad for n, w in own.items()} for own in wanted], atol=1e-5, rtol=1e-4)
    assert metrics["actor/kl"] == pytest.approx(statistics.fmean(map(statistics.fmean, kls)), abs=1e-5)
    assert metrics["critic/loss"] == pytest.approx(0.5 * advantages.square().mean().item(), rel=1e-4)


def test_warm_up_is_exact_and_an_adaptive_run_with_another_critic_resumes_exactly(run, project):
    settings = [*PPO, "critic.warmup_steps=2", f"critic.model.path={tiny.model_path('qwen3')}", "trainer.steps=5"]
    settings += ["algorithm={kl_coef: 0.1, kl_in: reward, kl_target: 0.01, kl_horizon: 16, updates_per_step: 2}"]
    settings += ["actor.optimizer={lr: 2e-2, warmup_steps: 2}", "critic.options.head_chunk_tokens=3"]
    unbroken = run(*settings, name="unbroken")
    assert ["actor/grad_norm" in line for line in unbroken] == [False, False, True, True, True]
    assert all(line["critic/grad_norm"] > 0 for line in unbroken)
    assert [line["actor/lr"] for line in unbroken[2:]] == [1e-2, 2e-2, 2e-2]
    # The KL starts at 0, below the target, and is then above it.
    assert [line["actor/kl_coef"] for line in unbroken[2:]] == pytest.approx([0.1, 0.09, 0.099])

    run(*settings, "trainer.steps=1")
    assert torch.equal(weights(project / "run" / "model"), weights(tiny.model_path()))
    run(*settings, "trainer.steps=3")
    assert run(*settings) == unbroken
    assert torch.equal(weights(project / "run" / "model"), weights(project / "unbroken" / "model"))
    with pytest.raises(ConfigError, match=r"critic\.model\.path: .* is not the model that"):
        run(*settings, "critic.model={}")


def test_the_reward_and_the_critics_explained_variance_rise(run):
    history = run(*PPO, "trainer.steps=20", "actor.optimizer.lr=5e-3", "rollout.samples_per_prompt=16")
    for key, gain in [("reward/mean", 0.3), ("critic/explained_variance", 0.2)]:
        early, late = (statistics.fmean(line[key] for line in lines) for lines in (history[:3], history[-8:]))
        assert late > early + gain


def test_equal_rewards_and_a_warm_up_that_fills_the_run_are_pointed_out(run, capsys, caplog):
    history = run(*PPO, "critic.warmup_steps=2", rewards=lambda completion: 0.5)
    assert [line["critic/explained_variance"] for line in history] == [None, None]
    said = capsys.readouterr().err + caplog.text
    assert all(text in said for text in ("critic.warmup_steps=2 takes all of trainer.steps=2", "Nothing was learnt"))


def test_grpo_takes_the_kl_in_the_reward_too(run):
    def first_step_only(completions, trainer_state):
        return [0 if trainer_state.global_step else len(set(text)) for text in completions]

    last = run("algorithm={kl_coef: 0.1, kl_in: reward}", rewards=first_step_only)[-1]
    assert (last["reward/std"], last["actor/trained_samples"], last["actor/kl_coef"]) == (0, 8, 0.1)


def test_a_critic_that_cannot_read_the_policys_ids_is_refused(run, project):
    for path, message in [
        (tiny.save_model(project / "few", vocab_size=tiny.VOCAB - 1), "another vocabulary"),
        (tiny.save_model(project / "short", max_position_embeddings=64), "reads at most 64 tokens"),
        (project / "absent", "can't load the configuration"),
    ]:
        with pytest.raises(ConfigError, match=rf"^critic\.model\.path: .*{message}"):
            run(*PPO, f"critic.model.path={path}")
