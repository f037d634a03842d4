"""Named sources and the curriculum, as settings."""

import pytest

from rl_config import ConfigError, SourceConfig, load_config, named_sources, source_weights, to_yaml

TWO = "data.train=[{path: a.jsonl, name: math, weight: 3}, {path: [b.csv, c.csv]}]"


def test_plain_paths_stay_texts_and_have_no_sources(tmp_path):
    config = load_config({"data": {"train": [f"{tmp_path}/a.jsonl", "openai/gsm8k:main:train"]}})
    assert config.data.train == [f"{tmp_path}/a.jsonl", "openai/gsm8k:main:train"]
    assert named_sources(config, "train") == source_weights(config) == {}


def test_sources_get_absolute_paths_and_default_names_and_survive_a_file(tmp_path):
    text = "data: {train: [{path: 'a.jsonl@[:5]', weight: 0.5}, 'openai/gsm8k:main:train', {path: [b.csv], name: é}]}"
    (tmp_path / "task.yaml").write_text(text, encoding="utf-8")
    config = load_config(tmp_path / "task.yaml")
    assert config.data.train[0] == SourceConfig(path=f"{tmp_path}/a.jsonl@[:5]", weight=0.5)
    assert config.data.train[2].path == [f"{tmp_path}/b.csv"]
    assert source_weights(config) == {"a": 0.5, "gsm8k": 1, "é": 1}
    (tmp_path / "stored.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert load_config(tmp_path / "stored.yaml") == load_config(config) == config


def test_overrides_reach_into_a_source_also_if_it_was_a_plain_path(tmp_path, monkeypatch):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "config.yaml").write_text("data: {train: [a.jsonl, {path: b.jsonl}], val: '${data.train}'}")
    monkeypatch.chdir(tmp_path)
    overrides = ["data.train.0.weight=2", "data.train.0.name=007", "data.train.1.path=[c.csv, d.csv]"]
    config = load_config(tmp_path / "task" / "config.yaml", overrides)
    assert config.data.val == config.data.train
    assert config.data.train == [
        SourceConfig(path=f"{tmp_path}/task/a.jsonl", name="007", weight=2),
        SourceConfig(path=[f"{tmp_path}/c.csv", f"{tmp_path}/d.csv"]),
    ]
    assert load_config(None, ["data.train={path: 1.csv, name: one}"]).data.train[0].name == "one"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train.0.weight=-1"], "data.train.0.weight must be at least 0"),
        (["data.train.0.weight=0", "data.train.1.weight=0"], "every weight is 0"),
        (["data.train.0.wieght=1"], "Did you mean data.train.0.weight"),
        (["data.train.0={name: x}"], "data.train.0.path is required"),
        (["data.train.1.path=[]"], "data.train.1.path is empty"),
        (["data.train.0.name=b"], "data.train.0 and data.train.1 both have the name `b`"),
        (["data.train.0.name=' '"], "data.train.0.name"),
        (["data.val={path: v.csv, weight: 2}"], "data.val.0.weight would be ignored"),
        (["reward.functions={name: gsm8k, sources: maths}"], "functions.0.sources names `maths`.*are: b, math"),
        (["reward.services={url: 'http://localhost', sources: [b, x]}"], "reward.services.0.sources names `x`"),
        (["reward.models={path: a/b, sources: x}"], "reward.models.0.sources names `x`"),
        (["data.train.0.tools=a.py", "data.train.0.agent=a.py:run"], "data.train.0.tools can't be used with"),
        (["data.train.0.system_prompt=hi", "rollout.agent=a.py:run"], "data.train.0.system_prompt can't be used with"),
        (["data.train.0.tools=a.py", "algorithm.name=sft"], "data.train.0.tools isn't read with algorithm.name=sft"),
        (["data.train.0.tools=a.py", "data.chat_template=false"], "data.train.0.tools needs the chat template"),
        (["data.train.0.tools=a.py", "data.val={path: v.csv, name: math, tools: b.py}"], "data.val.0.tools differs"),
        (["data.curriculum=adaptiv"], "Use `adaptive` or `file.py:Class`"),
        (["data.curriculum_kwargs.explore=0.1"], "needs a data.curriculum"),
        (["data.curriculum=adaptive", "algorithm.name=sft"], "algorithm.name=sft has none"),
        (["data.curriculum=adaptive", "algorithm.name=ppo", "rollout.samples_per_prompt=1"], "at least 2"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [TWO, *overrides])
