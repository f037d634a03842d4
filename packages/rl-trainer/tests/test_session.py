"""Loops and callbacks of the user's."""

import copy
import os
import signal

import pytest
import torch

import tiny
from projects import weights
from rl_config import ConfigError, load_config
from rl_trainer import Interrupted, TrainingError, train
from rl_trainer.algorithms import PolicyLoss, advantages, row_sums, token_weights
from rl_trainer.errors import WorkerLost
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import read_lines


def likelihood(outputs, batch):
    return -outputs.logprobs.sum() / 100, {"rows": len(batch)}


def imitate(session):
    for step in session.steps():
        session.log(session.actor.update(session.sample(step), likelihood))


def saved(project, name="run"):
    return Checkpoints(project / name / "checkpoints").steps()


def test_grpo_written_out_equals_the_built_in_loop(run, project):
    def loop(session):
        algorithm = session.config.algorithm
        for step in session.steps():
            batch = session.sample(step)
            batch = batch.with_tokens(advantages=advantages(batch, algorithm), weights=token_weights(batch))
            metrics = session.actor.update(batch, PolicyLoss(algorithm))
            session.publish()
            session.log(metrics)

    settings = "trainer.steps=3", "actor.optimizer={lr: 1e-2, eps: 1e-2, schedule: linear}"
    ours, built_in = run(*settings, loop=loop), run(*settings, name="built-in")
    for line, wanted in zip(ours, built_in, strict=True):
        shared = line.keys() & wanted.keys()
        assert shared >= ({"reward/mean", "actor/grad_norm", "actor/lr"} if line["step"] else {"val/reward"})
        assert {key: line[key] for key in shared} == pytest.approx({key: wanted[key] for key in shared}, abs=1e-6)
    assert (weights(project / "run" / "model") - weights(project / "built-in" / "model")).abs().max() < 1e-6
    assert (project / "run" / "report.html").is_file()
    assert "trained with a custom loop" in (project / "run" / "model" / "README.md").read_text()
    assert "trained with grpo" in (project / "built-in" / "model" / "README.md").read_text()


def test_the_end_of_a_step_publishes_and_a_sampler_with_its_own_weights_follows(run):
    def loop(session):
        for step in session.steps():
            for prompts in None, ["again"]:
                batch = session.sample(step, prompts)
                gap = (session.actor.score(batch) - batch.flat("sampler_logprobs")).abs().max()
                # Scoring takes the devices and changes nothing, so sampling may follow it.
                later = session.sample(step, ["more"], samples=1)
                gap += (session.actor.score(later) - later.flat("sampler_logprobs")).abs().max()
                session.log({f"gap/{bool(prompts)}": gap})
                session.actor.update(batch, likelihood, lr=0.05)
                if not prompts:
                    session.publish()

    history = run("actor.offload_weights=true", "data.val=[]", loop=loop)
    assert all(line["gap/False"] < 1e-4 and line["gap/True"] < 1e-4 and line["actor/lr"] == 0.05 for line in history)


@pytest.mark.parametrize("lora", [0, 2])
def test_the_reference_stays_the_initial_model(run, lora):
    def loop(session):
        for step in session.steps():
            batch = session.sample(step)
            wanted = tiny.reference(tiny.model_path())
            ids = torch.cat([batch.rows("prompt_ids")[0], response := batch.rows("response_ids")[0]])
            plain = wanted(ids[None]).logits[0, -len(response) - 1 : -1].log_softmax(-1)[range(len(response)), response]
            for name in ("reference", "actor"):
                session.log({name: abs(row_sums(getattr(session, name).score(batch), batch)[0] - plain.sum())})
            session.actor.update(batch, likelihood, lr=0.05)

    last = run("algorithm.reference=true", f"model.lora.rank={lora}", "data.val=[]", loop=loop)[-1]
    assert last["reference"] < 1e-4 < 1e-2 < last["actor"]


def test_a_loss_that_couples_rows_has_one_gradient_for_every_cut(run):
    def ranking(logprobs, batch):
        return row_sums(logprobs, batch).logsumexp(0), {}

    def loop(session):
        for step in session.steps():
            batch = session.sample(step)
            wanted = ranking(session.actor.score(batch), batch)[0]
            assert session.actor.update_coupled(batch, ranking)["loss"] == pytest.approx(wanted)
            session.log({"wanted": wanted})

    whole, cut = (run("data.val=[]", f"actor.micro_batch_size={size}", name=f"{size}", loop=loop) for size in (8, 1))
    assert [line["actor/grad_norm"] for line in cut] == pytest.approx([line["actor/grad_norm"] for line in whole], 1e-4)
    assert all(line["actor/loss"] == pytest.approx(line["wanted"]) for line in whole)


def test_prompts_made_at_run_time_need_no_data_and_are_numbered_through_the_step(run, project):
    def loop(session):
        for step in session.steps(validate=lambda step: {"val/own": len(session.sample(step, ["v"], score=False))}):
            first = session.sample(step, ["a", [{"role": "user", "content": "b"}]], samples=2, score=False)
            second = session.sample(step, [{"prompt": "a", "tag": 7}], samples=3)
            assert ("reward" in first, first["group_id"].tolist()) == (False, [0, 0, 1, 1])
            assert (second["group_id"].tolist(), second["episode_id"].tolist()) == ([2] * 3, [4, 5, 6])
            assert [row["tag"] for row in second["row"]] == [7] * 3
            assert second["reward"].tolist() == [len(text) for text in second["completion"]]
            assert list(first["completion"][:2]) != list(second["completion"][:2])
            session.log({"mean": second["reward"].mean()})

    history = run("data.train=[]", "data.val=[]", rewards=lambda completion: len(completion), loop=loop)
    assert [line.get("val/own") for line in history] == [4, None, 4]
    assert all(line["reward/mean"] == line["mean"] for line in history[1:])
    lines = read_lines(project / "run" / "samples" / "step-000002.jsonl")
    assert [(line["group"], line["reward"] is None) for line in lines][3:5] == [(1, True), (2, False)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, b: [s.actor.update(b, likelihood), s.sample(1, ["a"])], r"session\.publish\(\)"),
        (lambda s, b: s.actor.update(b, lambda out, _: (out.logprobs, {})), "must be a scalar"),
        (lambda s, b: s.sample(1), "sampled already"),
        (lambda s, b: s.sample(2), "current step, 1"),
        (lambda s, b: s.sample(["a"]), "not a list"),
        (lambda s, b: s.rows(1), "algorithm.name=sft"),
        (lambda s, b: s.reference, "algorithm.reference=true"),
        (lambda s, b: s.log({"x": b["reward"]}), "'x' must be one number"),
        (lambda s, b: s.state.update(seen={1: 2}), r"state\['seen'\] has the key 1"),
        (lambda s, b: s.state.update(seen=[(1, 2)]), r"state\['seen'\]\[0\] is a tuple"),
        (lambda s, b: s.steps(), "once"),
    ],
)
def test_a_mistake_in_a_loop_is_told_what_to_do(run, mistake, message):
    def loop(session):
        for step in session.steps():
            mistake(session, session.sample(step))

    with pytest.raises((TrainingError, ValueError), match=message):
        run("data.val=[]", loop=loop)


def test_what_could_never_be_called_is_refused_before_the_start(run, project):
    async def waiting(session): ...

    for arguments in {"loop": waiting}, {"loop": lambda: None}, {"callbacks": [lambda metrics: None]}:
        with pytest.raises(ConfigError, match="must be a plain function of"):
            run(**arguments)
    with pytest.raises(ConfigError, match="for a loop of your own"):
        run("algorithm.reference=true")
    assert not (project / "run").exists()


def counting(trouble):
    """A loop whose rate depends on its state. `trouble` is called with the step and the place in it."""

    def loop(session):
        for step in session.steps():
            session.state["count"] = session.state.get("count", 0) + 1
            batch = session.sample(step)
            trouble(step, "sampled")

            def loss(outputs, batch, step=step):
                trouble(step, "loss")
                return likelihood(outputs, batch)

            session.actor.update(batch, loss, lr=1e-3 * session.state["count"])
            trouble(step, "updated")
            session.publish()
            session.sample(step, ["a"], samples=1)

    return loop


@pytest.mark.parametrize(
    ("place", "error", "checkpoint"),
    [("sampled", KeyError, 3), ("loss", KeyError, 3), ("updated", KeyError, 2), ("updated", Interrupted, 4)],
)
def test_a_failure_saves_the_last_step_that_the_weights_still_are_and_resumes_exactly(
    run, project, place, error, checkpoint
):
    def trouble(*moment):
        if moment == (4, place):
            if error is Interrupted:
                return os.kill(os.getpid(), signal.SIGTERM)
            raise KeyError("the user's own")
        return None

    settings = "trainer={steps: 5, save_every: 2}", "data.val=[]"
    with pytest.raises(error, match="Stopped" if error is Interrupted else "the user's own"):
        run(*settings, loop=counting(trouble))
    assert saved(project)[-1] == checkpoint
    assert run(*settings, loop=counting(lambda *_: None)) == run(
        *settings, name="whole", loop=counting(lambda *_: None)
    )


def test_the_loop_is_called_again_after_a_lost_worker(run):
    failures = [WorkerLost("gone")]

    def trouble(*moment):
        if moment == (4, "updated") and failures:
            raise failures.pop()

    settings = "trainer={steps: 5, save_every: 2}", "data.val=[]"
    assert run(*settings, loop=counting(trouble)) == run(*settings, name="whole", loop=counting(trouble))


@pytest.mark.parametrize(("after_update", "last"), [(True, 3), (False, 2)])
def test_a_loop_that_breaks_ends_as_a_finished_run(run, project, after_update, last):
    def loop(session):
        for step in session.steps():
            batch = session.sample(step)
            if step < 3 or after_update:
                session.actor.update(batch, likelihood)
            if step == 3:
                break

    history = run("trainer.steps=9", loop=loop)
    assert (history[-1]["step"], "val/reward" in history[-1], saved(project)) == (last, True, [last])
    run(f"trainer.steps={last}", name="short", loop=imitate)
    assert weights(project / "run" / "model").equal(weights(project / "short" / "model"))


def test_callbacks_see_each_line_with_its_validation_and_can_end_the_run(rl, run, project):
    seen = []
    callbacks = [lambda step, metrics: step == 3, lambda step, metrics: seen.append(metrics)]
    history = run("trainer={steps: 9, eval_every: 2}", callbacks=callbacks)
    assert [(line["step"], "val/reward" in line) for line in seen] == [(1, False), (2, True), (3, False)]
    assert (history[-1]["step"], "val/reward" in history[-1], saved(project)) == (3, True, [3])
    run("trainer.steps=3", name="short")
    assert weights(project / "run" / "model").equal(weights(project / "short" / "model"))


def test_an_error_in_a_callback_is_the_users_own_and_loses_no_step(run, project):
    with pytest.raises(ZeroDivisionError) as raised:
        run("trainer.steps=5", callbacks=lambda step, metrics: 0 / (step - 2))
    assert raised.traceback[-1].name == "<lambda>"
    assert saved(project) == [2]


def test_a_finished_run_is_not_taken_for_that_of_another_loop(run):
    run(loop=imitate)
    with pytest.raises(ConfigError, match="the loop has changed"):
        run()


def test_the_given_config_stays_as_it_was(project):
    config = load_config(project / "config.yaml", ["model.dtype=auto"])
    before = copy.deepcopy(config)
    train(config)
    assert config == before
