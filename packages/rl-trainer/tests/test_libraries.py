"""The settings that name an environment library. The libraries themselves are in tests-backends/libraries."""

import pytest

from rl_config import ConfigError, load_config, named_sources
from rl_config.support.task_sets import TaskSetSource
from rl_rollout.environments.libraries import require_extra
from rl_trainer.data.rows import read_split
from rl_trainer.given import Given
from rl_trainer.run.code import code_pieces


def test_files_are_relative_to_the_config_and_addresses_stay(tmp_path):
    (file := tmp_path / "config.yaml").write_text("""
data:
  train:
    - {path: "verifiers:tasks.py?rows=2", agent: verifiers}
    - {path: "verifiers:word-games?split=test", agent: verifiers}
    - {path: a.jsonl, tools: [mcp.json, "http://127.0.0.1/tools.json"]}
    - {path: b.jsonl, environment: "http://127.0.0.1:8000"}
""")
    sources = named_sources(load_config(file), "train")
    assert sources["tasks"].path == f"verifiers:{tmp_path}/tasks.py?rows=2"
    assert sources["word-games"].path == "verifiers:word-games?split=test"
    assert sources["a"].tools == [f"{tmp_path}/mcp.json", "http://127.0.0.1/tools.json"]
    assert sources["b"].environment == "http://127.0.0.1:8000"


def test_a_task_set_has_nested_settings_and_a_range_of_rows():
    source = TaskSetSource.of("verifiers:words?rows=5&task.kinds=[a, b]&rows_from=2&task.hard=true", "data.train")
    assert source == ("words", {"task": {"kinds": ["a", "b"], "hard": True}}, 2, 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"train": "verifiers:words"}}, "Set rollout.agent=verifiers"),
        ({"data": {"train": [{"path": "verifiers:words"}]}}, "Set data.train.0.agent=verifiers"),
        ({"data": {"train": "a.jsonl"}, "rollout": {"agent": "verifiers"}}, "a.jsonl is no task set"),
    ],
)
def test_task_sets_and_their_agent_go_only_together(settings, message):
    with pytest.raises(ConfigError, match=message):
        read_split(load_config(settings), "train", None)


def test_an_edit_of_a_task_sets_file_is_noticed(tmp_path):
    config = load_config({"data": {"train": f"verifiers:{tmp_path}/tasks.py?rows=1"}})
    checksums = set()
    for weight in (1, 2):
        (tmp_path / "tasks.py").write_text(f"WEIGHT = {weight}")
        checksums.add(code_pieces(config, Given())["task set tasks: tasks.py"].checksum)
    assert len(checksums) == 2


def test_a_missing_library_names_its_extra():
    with pytest.raises(ConfigError, match=r"^rollout\.tools\.0 needs absent_library.*Install rl-trainer\[mcp\]"):
        require_extra("mcp", "absent_library", "rollout.tools.0")
