"""Runs with named sources, and with curricula."""

import json
import re
from collections import Counter
from statistics import fmean

import psutil
import pytest

import episodes
import tiny
from projects import samples, weights
from rl_config import ConfigError, load_config
from rl_engines import FsdpEngine
from rl_trainer import TrainingError, evaluate, train
from rl_trainer.commands.report.contents import describe_runs
from rl_trainer.run.files import read_lines

REWARDS = """
def length(completion, answer):
    return {"score": len(completion) / 10, "long": len(completion) > 5}


def letters(completions, letter, source, **_):
    assert set(source) == {"spell"}
    return [100 + text.count(wanted) for text, wanted in zip(completions, letter)]


def half_flat(completion, answer):
    return 1 if int(answer) % 2 else len(set(completion)) / 20
"""
CURRICULA = """
class Lowest:
    def __init__(self, rows, source, start=0):
        self.last = [start] * len(rows)

    def choose(self, step, count):
        return sorted(range(len(self.last)), key=self.last.__getitem__)[:count]

    def update(self, step, indices, rewards):
        for index, group in zip(indices, rewards):
            self.last[index] = sum(group)

    def metrics(self):
        return {"highest": max(self.last)}

    def state_dict(self):
        return self.last

    def load_state_dict(self, state):
        self.last = state


class Backwards:
    def __init__(self, rows):
        self.size = len(rows)

    def choose(self, step, count):
        return [self.size - step] * count


class Forgetful(Backwards):
    def update(self, step, indices, rewards): ...


class Beyond:
    def choose(self, step, count):
        return [6] * count


class Sets(Lowest):
    def state_dict(self):
        return {"seen": {1}}


class Breaks(Lowest):
    def choose(self, step, count):
        self.last[0] = -1
        return [1 // (3 - step)] * count


class NoStep:
    def choose(self, count): ...
"""
MIXED = [
    "data.train=[{path: train.jsonl, name: talk, weight: 1}, {path: spell.jsonl, weight: 2}]",
    "data.val=[{path: val.jsonl, name: talk}, spell.jsonl]",
    "reward.functions=[{name: mixed.py:length, sources: talk}, {name: mixed.py:letters, sources: [spell]}]",
    "trainer.prompts_per_step=3",
]


@pytest.fixture(autouse=True)
def _files(project, monkeypatch):
    kinds = dict.fromkeys("ei", "front") | dict.fromkeys("aou", "back")
    rows = [{"question": f"write {letter}", "letter": letter, "data_source": kinds[letter]} for letter in "aeiou"]
    (project / "spell.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (project / "mixed.py").write_text(REWARDS)
    (project / "curricula.py").write_text(CURRICULA)
    monkeypatch.chdir(project)


def prompts(folder, source=None):
    """One for each group."""
    return [line["prompt"][0]["content"] for line in samples(folder)[::4] if source in (None, line["source"])]


def test_each_source_has_its_share_its_rewards_and_its_curves_in_every_command(rl, run, project):
    history = run(*MIXED)
    for line in history[1:]:
        records = read_lines(project / "run" / "samples" / f"step-{line['step']:06d}.jsonl")
        assert Counter(record["source"] for record in records) == {"talk": 4, "spell": 8}
        assert (line["train/talk/prompts"], line["train/spell/prompts"]) == (1, 2)
        wanted = {"talk": [], "spell": []}
        for record in records:
            text, letter = record["completion"], record["prompt"][0]["content"][-1]
            wanted[record["source"]].append(len(text) / 10 if record["source"] == "talk" else 100 + text.count(letter))
            assert record["reward"] == wanted[record["source"]][-1]
        assert [line[f"train/{name}/reward"] for name in wanted] == [fmean(each) for each in wanted.values()]
        assert ("train/talk/long" in line, "train/spell/long" in line) == (True, False)
    first = history[0]
    assert (first["val/talk/scored"], first["val/spell/scored"], first["val/front/scored"]) == (3, 5, 2)
    assert first["val/talk/reward"] < 100 <= first["val/spell/reward"]

    (shown,) = describe_runs([project / "run"])
    assert [(each["name"], each["share"]) for each in shown["sources"]] == [
        ("spell", 2 / 3),
        ("talk", 1 / 3),
        ("back", 0),
        ("front", 0),
    ]
    assert [group["source"] for group in shown["batches"][-1]["groups"][:3]] == ["talk", "spell", "talk"]
    card = (project / "run" / "model" / "README.md").read_text()
    assert "`train.jsonl` as `talk` at 33.3%, `spell.jsonl` at 66.7%" in card
    assert "`mixed.py:length` x 1 for `talk`" in card
    assert str(project) not in card
    scores = evaluate(load_config("config.yaml", MIXED))
    assert (scores["val/talk/reward"], scores["val/spell/pass@1"]) == (first["val/talk/reward"], 1)
    status, output, _ = rl("preview", "config.yaml", *MIXED)
    assert (status, re.findall(r"--- (\w+): /", output)) == (0, ["talk", "spell"])
    assert "spell: 5 rows, 66.7% of the draws, 0.8 epochs" in output
    rows = [{"source": "talk", "answer": "1"}, {"source": "spell", "answer": None, "letter": "a"}]
    (project / "written.jsonl").write_text("".join(json.dumps(row | {"completion": "aa"}) + "\n" for row in rows))
    _, output, _ = rl("score", "config.yaml", "written.jsonl", "--json", *MIXED)
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [0.2, 102]


def test_a_loop_that_samples_its_rows_again_keeps_their_sources(run):
    def loop(session):
        for step in session.steps():
            batch = session.sample(step)
            again = session.sample(step, [batch["row"][group[0]] for group in batch.groups()])
            assert list(again["source"]) == list(batch["source"])
            assert (again["reward"] >= 100).tolist() == [source == "spell" for source in batch["source"]]

    assert run(*MIXED, "data.val=[]", "trainer.steps=1", loop=loop)[-1]["train/spell/prompts"] == 4


def test_a_branch_keeps_its_place_in_each_source_whose_rows_are_unchanged(run, project):
    plain = ["data.shuffle=false", "data.val=[]"]
    run(*plain)
    run(*plain, *MIXED[::2], "trainer={steps: 3, prompts_per_step: 3, resume_from: run}", name="mixed")
    assert prompts(project / "mixed") == ["write a", "b c d e f g", "write e"]
    with pytest.raises(ConfigError, match=r"the weight of the source talk is 5\.0, but was 1\.0"):
        run(*plain, *MIXED[::2], "trainer={steps: 4, prompts_per_step: 3}", "data.train.0.weight=5", name="mixed")
    changed = ["data.train.0.path=val.jsonl", "data.train.1.weight=1", "trainer={steps: 4, resume_from: mixed}"]
    run(*plain, *MIXED[::2], *changed, name="other")
    assert prompts(project / "other") == ["a", "write i"]


@pytest.mark.parametrize("curriculum", ["adaptive", "curricula.py:Lowest"])
def test_a_run_with_a_curriculum_that_failed_and_was_resumed_equals_an_unbroken_one(run, project, curriculum):
    settings = [
        f"data.curriculum={curriculum}",
        "reward.functions=mixed.py:half_flat",
        "data.val=[]",
        "trainer.steps=7",
    ]

    def fail(step, metrics):
        assert step != 3

    with pytest.raises(AssertionError):
        run(*settings, callbacks=fail)
    history = run(*settings)
    assert history == run(*settings, name="unbroken")
    assert any(name.startswith("curriculum/") for name in history[-1])
    assert samples(project / "run") == samples(project / "unbroken")
    assert weights(project / "run" / "model").equal(weights(project / "unbroken" / "model"))
    assert len(set(Counter(prompts(project / "run")).values())) > 1


def test_a_curriculum_gets_the_rewards_of_its_own_source(run, project):
    history = run(*MIXED, "data.val=[]", "data.curriculum=curricula.py:Lowest", "data.curriculum_kwargs.start=-1")
    assert prompts(project / "run", "spell") == ["write a", "write e", "write i", "write o"]
    assert history[0]["curriculum/spell/highest"] == -1
    assert history[1]["curriculum/talk/highest"] == pytest.approx(4 * history[0]["train/talk/reward"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Beyond", r"must return 2 indices from 0 to 5 for step 1, not \[6, 6\]"),
        ("Sets", r"state_dict\(\)\['seen'\] is a set"),
        ("Breaks", r"failed in `choose`: .*curricula.py, line \d+: ZeroDivisionError"),
    ],
)
def test_a_faulty_curriculum_is_named_and_its_half_changed_state_is_not_saved(run, project, name, message):
    with pytest.raises(TrainingError, match=message):
        run(f"data.curriculum=curricula.py:{name}", "data.val=[]", "trainer.steps=4")
    assert not list(project.glob("run/checkpoints/step-*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*MIXED, "reward.functions.1.sources=talk"], r"No reward scores the source `spell` \(.*spell.jsonl, line 1"),
        ([*MIXED, "data.val=val.jsonl"], "No reward scores .*val.jsonl, line 1: it belongs to no source"),
        ([*MIXED, "reward.functions.0.sources=[]"], "`length` requires `answer`, but the row at .*spell.jsonl"),
        ([*MIXED, "data.max_prompt_tokens=9"], "every row of the source `spell` is too long"),
        (["data.train=spell.jsonl", "reward.functions.0.sources=bak"], "names `bak`.*The sources are: back, front"),
        (["data.curriculum=curricula.py:Missing"], "has no `Missing`"),
        (["data.curriculum=curricula.py:Forgetful"], "needs both `state_dict"),
        (["data.curriculum=curricula.py:NoStep"], r"`choose` must take \(self, step, count\)"),
        (["data.curriculum=adaptive", "data.curriculum_kwargs.explor=1"], "unexpected keyword argument 'explor'"),
        (["data.curriculum=adaptive", "data.curriculum_kwargs.explore=0"], "explore must be above 0"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(run, project, monkeypatch, settings, message):
    monkeypatch.setattr(FsdpEngine, "__init__", lambda *_, **__: pytest.fail("A model was loaded."))
    with pytest.raises(ConfigError, match=message):
        run(*settings)
    assert not (project / "run").exists()


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_written_rows_have_shares_a_curriculum_and_a_loss_for_each_source(project, algorithm):
    for name, texts in ("few", ["a", "b c d"]), ("many", ["1", "2 3", "4 5 6", "7 8"]):
        rows = [{"prompt": "say", "completion": text, "chosen": text, "rejected": "no"} for text in texts]
        (project / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def history(name, **data):
        config = {
            "model": {"path": tiny.model_path(), "dtype": "float32"},
            "algorithm": {"name": algorithm},
            "actor": {"optimizer": {"lr": 1e-2}},
            "cluster": {"device": "cpu"},
            "trainer": {"steps": 2, "prompts_per_step": 6, "eval_every": 1, "output_dir": name},
        }
        return train(config | {"data": data})

    sources = [{"path": "few.jsonl", "weight": 1}, {"path": "many.jsonl", "weight": 2}]
    _, before, step = history("whole", train=sources, val="${data.train}")
    # Each step has every row once, so its loss is that of the validation before it.
    for name in ("few", "many"):
        assert step[f"train/{name}/loss"] == pytest.approx(before[f"val/{name}/loss"], abs=1e-5)
    assert abs(step["train/few/loss"] - step["train/many/loss"]) > 1e-3
    sources[0]["weight"] = 10
    first, _ = history("tilted", train=sources, curriculum="curricula.py:Backwards")
    assert (first["train/few/prompts"], first["train/many/prompts"]) == (5, 1)


EPISODES = '''
import asyncio
from pathlib import Path

HERE = Path(__file__).parent


def look():
    """Looks around."""


class Door:
    async def reset(self, source, **_):
        self.mark = HERE / f"open-{source}-{id(self)}"
        self.mark.touch()
        await asyncio.sleep(0.02)
        self.open = len(list(HERE.glob("open-*")))
        return f"door of {source}"

    def get_reward(self):
        return 10 * self.open

    def close(self):
        self.mark.unlink()
'''


def test_each_source_has_its_own_columns_system_prompt_tools_and_environment(rl, run, project):
    (project / "episodes.py").write_text(EPISODES)
    (project / "rooms.jsonl").write_text('{"room": 1}\n')
    (project / "tools.jinja").write_text(episodes.HERMES)
    sources = [
        "{path: train.jsonl, name: talk, weight: 1, tools: 'episodes.py:look'}",
        "{path: spell.jsonl, prompt_key: letter, answer_key: question, system_prompt: spell it}",
        "{path: rooms.jsonl, name: left, environment: 'episodes.py:Door'}",
        "{path: rooms.jsonl, name: right, environment: 'episodes.py:Door', system_prompt: ''}",
    ]
    settings = [f"data.train=[{', '.join(sources)}]", "data.val={path: rooms.jsonl, name: left}"]
    settings += ["model.chat_template=tools.jinja", "data.system_prompt=go"]
    settings += ["trainer={steps: 1, prompts_per_step: 4}", "rollout.max_concurrent_episodes=1"]
    with pytest.raises(ConfigError, match="No reward scores the source `talk`"):
        run(*settings, "reward.functions=[]")
    with pytest.raises(ConfigError, match=r"The source `right`: environment .*has no `Dor`"):
        run(*settings, "data.train.3.environment=episodes.py:Dor")

    settings += ["reward.functions={name: 'mixed.py:length', sources: [talk, spell]}"]
    before = set(psutil.Process().children(recursive=True))
    first, _ = run(*settings)
    assert set(psutil.Process().children(recursive=True)) <= before
    lines = {line["source"]: line for line in samples(project / "run")}
    texts = {source: [message["content"] for message in line["prompt"]] for source, line in lines.items()}
    assert (texts["left"], texts["right"], texts["talk"][0]) == (["go", "door of left"], ["door of right"], "go")
    assert texts["spell"] == ["spell it", lines["spell"]["answer"].removeprefix("write ")]
    # No environment has seen another open, of either source.
    assert {line["reward"] // 10 for line in samples(project / "run") if line["source"] in ("left", "right")} == {1}
    assert (first["val/left/reward"] // 10, lines["talk"]["reward"] <= 1) == (1, True)
    shown = [json.loads(line) for line in rl("preview", "config.yaml", "--json", *settings)[1].splitlines()]
    assert [line["source"] for line in shown if "look;" in line["text"]] == ["talk"] * 6
    (project / "written.jsonl").write_text('{"source": "left", "completion": "hi"}\n')
    status, _, errors = rl("score", "config.yaml", "written.jsonl", *settings)
    assert (status, "No reward scores the source `left`" in errors) == (2, True)
    with pytest.raises(ConfigError, match="system_prompt of the source spell is other, but was spell it"):
        run(*settings, "data.train.1.system_prompt=other")
