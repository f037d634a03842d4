import pytest

from rl_config import load_config
from rl_config.paths import hub_dataset


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("cwd", "task"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, name="config.yaml"):
        (tmp_path / "task" / name).write_text(text)
        return load_config(f"../task/{name}", overrides)

    return load


def test_a_path_is_relative_to_where_it_was_written(load, tmp_path):
    text = """
    model: {path: ./base}
    data: {train: [a.jsonl, b.jsonl, ~/c.jsonl, ../d.jsonl], val: v.jsonl}
    reward: {functions: ["r.py:score", "package.module:score"]}
    trainer: {output_dir: out}
    """
    config = load(text, "data.train.1=e.jsonl", "data={val: w.jsonl}", "reward.functions.0.weight=2")
    paths = [config.model.path, *config.data.train, *config.data.val, config.trainer.output_dir]
    expected = ["task/base", "task/a.jsonl", "cwd/e.jsonl", "home/c.jsonl", "d.jsonl", "cwd/w.jsonl", "task/out"]
    assert paths == [str(tmp_path / path) for path in expected]
    assert [f.name for f in config.reward.functions] == [f"{tmp_path}/task/r.py:score", "package.module:score"]


def test_paths_in_a_mapping_are_relative_to_the_working_directory(tmp_path):
    assert load_config({"data": {"train": "a.jsonl"}}).data.train == [f"{tmp_path}/cwd/a.jsonl"]


def test_a_reference_to_a_path_means_the_same_file(load, tmp_path):
    assert load("data: {val: '${data.train}'}", "data.train=a.jsonl").data.val == [f"{tmp_path}/cwd/a.jsonl"]
    assert load("data: {train: a.jsonl}", "data.val=${data.train}").data.val == [f"{tmp_path}/task/a.jsonl"]
    config = load("trainer: {output_dir: 'seed-${trainer.seed}'}", "trainer.seed=2")
    assert config.trainer.output_dir == f"{tmp_path}/task/seed-2"


@pytest.mark.parametrize("name", ["gpt2", "Qwen/Qwen2.5-0.5B"])
def test_a_model_is_a_hub_id_unless_it_exists(load, tmp_path, name):
    assert load(f"model: {{path: {name}}}").model.path == name
    (tmp_path / "task" / name).mkdir(parents=True)
    assert load(f"model: {{path: {name}}}").model.path == str(tmp_path / "task" / name)


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("a/b", ("a/b", None, None)),
        ("a/b-v1.5:train", ("a/b-v1.5", None, "train")),
        ("a/b:test[:200]", ("a/b", None, "test[:200]")),
        ("a/b:main:train[10%:20%]+test", ("a/b", "main", "train[10%:20%]+test")),
        ("data/b.JSONL", None),
        ("data/b.xlsx", None),
        ("a/b/c", None),
        ("./b", None),
        ("b", None),
        ("is/here", None),
    ],
)
def test_hub_data_sets_are_told_from_files(tmp_path, source, parts):
    (tmp_path / "cwd/is/here").mkdir(parents=True)
    assert hub_dataset(source, tmp_path / "cwd") == parts
    expected = source if parts else str(tmp_path / "cwd" / source)
    assert load_config(None, [f"data.train={source}"]).data.train == [expected]


def test_the_run_folder_is_named_after_the_file(load, tmp_path):
    configs = {"task": load(""), "small": load("", name="small.yaml"), "run": load_config()}
    for name, config in configs.items():
        assert config.trainer.output_dir == f"{tmp_path}/cwd/runs/{name}"
