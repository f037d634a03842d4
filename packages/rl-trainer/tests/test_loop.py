"""Whole runs on a tiny model, through the Python entry point."""

import asyncio
import json
import statistics
import traceback
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from rl_config import ConfigError, load_config
from rl_engines import FsdpEngine
from rl_trainer import TrainingError, evaluate
from rl_trainer.algorithms import losses
from rl_trainer.run.files import read_lines
from rl_trainer.sampling.experience import Experience


@pytest.fixture
def spy(monkeypatch):
    """Records each step's episodes, and the engines' calls with the gradient that each optimizer step got."""
    seen = {"episodes": [], "gradients": [], "forward": [], "forward_backward": [], "__init__": []}

    def wrap(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (note(*args), original(*args, **kwargs))[1])

    def note_gradient(engine, lr):
        seen["gradients"].append(torch.cat([gradient.flatten() for _, gradient in engine.named_gradients()]))

    wrap(Experience, "of", seen["episodes"].append)
    wrap(FsdpEngine, "optimizer_step", note_gradient)
    for name in ("forward", "forward_backward", "__init__"):
        wrap(FsdpEngine, name, lambda _, first, *rest, name=name: seen[name].append(first))
    return seen


def plain_grpo_gradient(episodes, aggregation, temperature):
    """The textbook loss, over every scored sample, on plain transformers."""
    model, losses = tiny.reference(tiny.model_path()), []
    scored = [episode for episode in episodes if episode.score.reward is not None]
    for episode in scored:
        own = episode.trajectories[0]
        group = [other.score.reward for other in scored if other.group == own.group_id]
        advantage = (episode.score.reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        losses.append(-advantage * tiny.logprobs(model, own.prompt_ids, own.response_ids, temperature))
    total = {
        "token-mean": torch.cat(losses).mean(),
        "seq-mean-token-mean": sum(loss.mean() for loss in losses) / len(losses),
        "seq-mean-token-sum": torch.cat(losses).sum() / len(losses),
        "seq-mean-token-sum-norm": torch.cat(losses).sum() / len(losses) / 30,
    }[aggregation]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(total, list(model.parameters()))])


@pytest.mark.parametrize(
    ("aggregation", "budget"),
    [
        ("token-mean", 1000),
        ("token-mean", 1),
        ("seq-mean-token-mean", 40),
        ("seq-mean-token-sum", 60),
        ("seq-mean-token-sum-norm", 50),
    ],
)
def test_the_gradient_is_plain_grpos_although_known_work_is_left_out(run, spy, aggregation, budget):
    def patchy(completion_ids, answer):
        """The group with answer 0 has no signal, and the others lose some samples."""
        pairs = zip(completion_ids, answer, strict=True)
        return [0.1 if key == "0" else None if ids[0] % 4 == 0 else sum(ids) % 7 for ids, key in pairs]

    sizes = ["trainer.steps=1", "trainer.prompts_per_step=6", "rollout.samples_per_prompt=6", "data.val=[]"]
    sampling = ["rollout.temperature=1.6", "rollout.top_p=0.95", "rollout.max_new_tokens=30"]
    cut = [f"algorithm.aggregation={aggregation}", f"actor.max_tokens_per_micro_batch={budget}"]
    (metrics,) = run(*sizes, *sampling, *cut, rewards=patchy)
    (episodes,), (gradient,) = spy["episodes"], spy["gradients"]
    wanted = plain_grpo_gradient(episodes, aggregation, 1.6)
    assert (gradient - wanted).abs().max() < 1e-4 * wanted.abs().max()
    assert metrics["actor/grad_norm"] == pytest.approx(wanted.norm().item(), rel=1e-4)
    assert 0 < metrics["rollout/logprob_gap"] < 1e-4

    assert 0 < metrics["response/truncated"] < 1
    assert metrics["reward/unscored"] == sum(episode.score.reward is None for episode in episodes) > 0
    assert len(spy["forward_backward"][0]) == metrics["actor/trained_samples"] <= 36 - 6 - metrics["reward/unscored"]
    # The one row is the trial of the weights before they are saved.
    assert (list(map(len, spy["forward"])), len(spy["__init__"])) == ([1], 1)


def test_with_no_signal_nothing_is_computed_or_changed(run, spy, project, caplog):
    history = run("actor.optimizer.weight_decay=0.5", rewards=lambda completion: 0.3)
    assert [line["actor/grad_norm"] for line in history[1:]] == [0, 0]
    assert not spy["forward_backward"]
    assert "Nothing was learnt in steps 1 to 2" in caplog.text
    before, after = (tiny.reference(path).state_dict() for path in (tiny.model_path(), project / "run" / "model"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_it_learns_and_the_export_gives_the_validated_answers(run, project):
    history = run("trainer.steps=25", "actor.optimizer.lr=1e-2", "rollout.samples_per_prompt=8")
    assert history[0]["val/reward"] < 0.3 < 0.8 < history[-1]["val/reward"]
    assert max(line["rollout/logprob_gap"] for line in history[1:]) < 1e-4

    folder = project / "run" / "model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for record in read_lines(project / "run" / "validation" / "step-000025.jsonl"):
        inputs = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == record["completion"]
    metrics = evaluate(load_config(project / "config.yaml", [f"model.path={folder}"]))
    logged = {key: value for key, value in history[-1].items() if key.startswith("val/")}
    assert "val/reward" in logged
    assert logged.items() <= metrics.items()


def test_the_run_folder_keeps_the_contract(run, project, capsys):
    run("trainer.steps=5", "trainer.eval_every=2", "trainer.save_every=1")
    folder = project / "run"
    lines = [json.loads(line, parse_constant=pytest.fail) for line in (folder / "metrics.jsonl").open()]
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4, 5]
    assert [line["step"] for line in lines if "val/reward" in line and "val/some" in line] == [0, 2, 4, 5]
    keys = "reward/mean reward/some response/length actor/loss actor/grad_norm rollout/logprob_gap time/step".split()
    assert all(set(keys) <= line.keys() and line["rollout/staleness"] == 0 for line in lines[1:])
    samples = read_lines(folder / "samples" / "step-000001.jsonl")
    assert statistics.fmean(sample["reward"] for sample in samples) == lines[1]["reward/mean"]
    assert len({(str(sample["prompt"]), sample["completion"]) for sample in samples}) == 8
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000004", "step-000005"]
    assert load_config(folder / "config.yaml").actor.max_tokens_per_micro_batch > 0
    output = capsys.readouterr()
    assert "2 prompts x 4 samples = 8 samples, in 1 update" in output.err
    assert "temperature 1.0, top_p 1.0" in output.err
    assert not output.out


def test_several_updates_use_disjoint_groups_and_the_schedule_ends_at_its_floor(run, spy):
    optimizer = "actor.optimizer={lr: 3e-2, schedule: linear, min_lr_ratio: 0.5}"
    history = run("trainer.prompts_per_step=6", "algorithm.updates_per_step=3", optimizer)
    assert [set(part["group_id"].tolist()) for part in spy["forward_backward"]] == [{0, 1}, {2, 3}, {4, 5}] * 2
    assert len(spy["forward"][:-1]) == 2 * 2
    assert [line["actor/lr"] for line in history[1:]] == pytest.approx([3e-2, 1.5e-2])
    assert history[1]["actor/clip_fraction"] > 0
    assert history[1]["rollout/logprob_gap"] < 1e-4


def test_dropout_in_the_config_leaves_the_first_ratio_at_1_and_the_first_kl_at_0(run):
    history = run(f"model.path={tiny.model_path('gpt2')}", "algorithm.kl_coef=0.1", "rollout.temperature=0.6")
    assert history[1]["rollout/logprob_gap"] < 1e-4
    assert abs(history[1]["actor/kl"]) < 1e-7 < 1e-5 < history[2]["actor/kl"]


def test_with_a_kl_term_samples_without_advantage_are_still_trained(run, spy):
    def first_step_only(completions, trainer_state):
        return [0 if trainer_state.global_step else len(set(text)) for text in completions]

    history = run("algorithm.kl_coef=0.1", rewards=first_step_only)
    assert history[2]["actor/trained_samples"] == 8
    assert history[2]["actor/loss"] == pytest.approx(0.1 * history[2]["actor/kl"])
    assert history[2]["actor/grad_norm"] > 0


def test_the_seed_decides_the_run(run):
    assert run(name="first") == run(name="again") != run("trainer.seed=1", name="other")


def test_ids_beyond_the_tokenizer_and_a_declined_model_work(run, project, spy, caplog):
    history = run(f"model.path={tiny.save_model(project / 'padded', 'own-attention', vocab_size=128)}")
    assert max(max(episode.trajectories[0].response_ids) for episode in spy["episodes"][0]) >= tiny.VOCAB
    assert 0 < history[1]["rollout/logprob_gap"] < 1e-4
    assert "plain path" in caplog.text


def test_overlong_prompts_are_dropped_and_counted(run, project, caplog):
    run("data.max_prompt_tokens=14", "trainer.steps=3")
    assert "data.train: dropped 2 of 6 prompts" in caplog.text
    seen = {s["prompt"][0]["content"] for file in (project / "run" / "samples").iterdir() for s in read_lines(file)}
    assert seen == {"a", "one two", "say it", "hello"}


def test_a_reward_that_breaks_stops_the_run_with_its_traceback_and_loses_no_step(run, project):
    broken = project / "broken"
    broken.touch()

    def fragile(completions, trainer_state):
        if trainer_state.global_step == 2 and Path(broken).exists():
            raise KeyError("the judge is down")
        return [len(set(text)) for text in completions]

    with pytest.raises(TrainingError, match=r"(?s)None of the 8 samples of step 3.*in fragile.*the judge is down"):
        run("trainer.steps=4", rewards=fragile)
    assert (project / "run" / "checkpoints" / "step-000002").is_dir()
    broken.unlink()
    assert run("trainer.steps=4", rewards=fragile) == run("trainer.steps=4", rewards=fragile, name="unbroken")


@pytest.mark.parametrize(("steps", "last"), [(2, 2), (9, 5)])
def test_a_run_with_no_finite_gradient_fails_and_writes_no_model(run, project, monkeypatch, caplog, steps, last):
    monkeypatch.setattr(
        "rl_trainer.algorithms.update.PolicyLoss", lambda _: lambda out, _: (out.logprobs.sum() * torch.nan, {})
    )
    with pytest.raises(TrainingError, match=f"no finite gradient in steps 1 to {last}"):
        run(f"trainer.steps={steps}")
    assert [line["actor/grad_norm"] for line in read_lines(project / "run/metrics.jsonl")[1:]] == [None] * last
    assert "not finite, and was not applied" in caplog.text
    with pytest.raises(TrainingError, match="no finite gradient"):
        run(f"trainer.steps={steps}")
    assert not (project / "run/model").exists()


def test_rows_and_weighted_callables_from_a_notebooks_event_loop(run):
    async def bonus(level):
        return {"score": level, "mean": -1}

    async def notebook():
        rows = [{"question": "a", "level": 2}]
        return run(train_rows=rows, val_rows=iter(rows), rewards=[lambda completion: 1, (bonus, 0.25)])

    last = asyncio.run(notebook())[-1]
    assert (last["val/reward"], last["reward/mean"], last["reward/extra/mean"]) == (1.5, 1.5, -1)


@pytest.mark.parametrize("rows", [[], ["a", "b"], "train.jsonl", {"prompt": "a"}])
def test_rows_that_are_not_mappings_are_refused(run, rows):
    with pytest.raises(ConfigError, match="train_rows must hold a mapping for each row"):
        run(train_rows=rows)


def test_a_breakpoint_in_the_loss_is_reached_on_the_callers_stack(run, monkeypatch):
    stacks, original = [], losses._exp
    monkeypatch.setattr("sys.breakpointhook", lambda: stacks.append([f.name for f in traceback.extract_stack()]))
    monkeypatch.setattr(losses, "_exp", lambda *args: (breakpoint(), original(*args))[1])
    run("trainer.steps=1")
    assert "test_a_breakpoint_in_the_loss_is_reached_on_the_callers_stack" in stacks[0]
