import pytest

from rl_config import ConfigError
from rl_config.support.code import load_object


def test_a_file_that_failed_to_import_loads_once_it_is_mended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "mended.py").write_text("1 / 0\n")
    with pytest.raises(ConfigError, match=r"mended\.py, line 1: ZeroDivisionError"):
        load_object(f"{file}:tool", "rollout.tools.0")
    file.write_text("def tool():\n    return 3\n")
    assert load_object(f"{file}:tool", "rollout.tools.0")() == 3
