import functools
import importlib
import importlib.util
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rl_reward
from rl_config import ConfigError
from rl_reward import Sample, pool


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([], "There is no reward"),
        (["gsm8"], "Did you mean `gsm8k`?"),
        (["/nowhere/r.py:f"], "/nowhere/r.py doesn't exist"),
        (["no_such_module:f"], "No module named 'no_such_module'"),
        ([{"name": "gsm8k", "kwargs": {"strict": True}}], "doesn't take `strict`"),
        ([{"name": "regex", "kwargs": {"pattern": "(a"}}], "bad pattern '(a'"),
        ([3], "not callable"),
        ([lambda completion, /: 1], "by position only"),
        ([functools.partial(lambda lock: 1, lock=threading.Lock())], "can't be sent"),
    ],
)
def test_a_bad_setting_is_a_config_error(make_loop, functions, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        make_loop(*functions)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport absent", "r.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        ("\n\ndef f(:", "r.py, line 3: SyntaxError"),
        ("raise SystemExit(4)", "r.py, line 1: SystemExit: 4"),
        ("import os; os._exit(4)", "exit code 4"),
        ("def g(): pass", "has no `f`. It defines: g."),
        ("f = 3", "not callable"),
    ],
)
def test_a_bad_file_is_a_config_error(make_loop, tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        make_loop(f"{tmp_path}/r.py:f")
    assert "Traceback" not in str(caught.value)


def test_an_import_that_hangs_is_a_config_error(make_loop, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "IMPORT_SECONDS", 1)
    (tmp_path / "r.py").write_text("import time\ntime.sleep(600)")
    with pytest.raises(ConfigError, match=r"r\.py:f`\) took more than 1 s"):
        make_loop(f"{tmp_path}/r.py:f")


def test_a_file_imports_its_siblings_and_only_in_the_worker(make_loop, score, tmp_path):
    (tmp_path / "sibling_of_reward.py").write_text("VALUE = 3")
    (tmp_path / "math.py").write_text(
        "import math, sibling_of_reward\ndef f(scale): return math.floor(scale) * sibling_of_reward.VALUE"
    )
    loop = make_loop({"name": f"{tmp_path}/math.py:f", "weight": 0.5, "kwargs": {"scale": 4.5}})
    assert score(loop, "a")[0].reward == 6
    assert loop.names == ["f"]
    assert "sibling_of_reward" not in sys.modules


def test_any_callable_travels(make_loop, score, tmp_path, monkeypatch):
    (tmp_path / "on_path.py").write_text("def found(completion): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "off.py").write_text("def loaded(completion): return 2")
    spec = importlib.util.spec_from_file_location("not_on_path", tmp_path / "off.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    captured = 3

    class Judge:
        async def __call__(self, completion):
            return 4

    def scaled(completion, scale):
        return scale

    found = importlib.import_module("on_path").found
    loop = make_loop(
        "on_path:found", found, module.loaded, lambda: captured, Judge(), functools.partial(scaled, scale=5)
    )
    (result,) = score(loop, Sample(prompt="Q", completion="a", row={"scale": -1}))
    assert result.metrics == {"found": 1, "found_2": 1, "loaded": 2, "lambda": 3, "Judge": 4, "scaled": 5}
    assert loop.names == list(result.metrics)


def test_a_script_needs_no_main_guard_or_close_and_keeps_its_stdout(tmp_path):
    (tmp_path / "script.py").write_text("""
import asyncio, os, sys
from rl_config import RewardConfig
from rl_reward import RewardLoop, Sample
heavy = lambda: len({"torch", "transformers", "math_verify", "sympy", "httpx"} & set(sys.modules))
def noisy(completion):
    print("from print")
    os.write(1, b"from the descriptor")
    return heavy() + len(sys.stdin.read())
loop = RewardLoop(RewardConfig(workers=1), [noisy])
print(asyncio.run(loop.score([Sample(prompt="Q", completion="a")]))[0].reward, heavy())
""")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, input="typed")
    assert (done.returncode, done.stdout, done.stderr) == (0, "0.0 0\n", "from print\nfrom the descriptor")


def test_the_readme_example_prints_what_it_says():
    code, output = re.findall(
        r"```(?:python|text)\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == output


def test_public_names():
    assert rl_reward.__all__ == "Replicas RewardLoop Sample SandboxError Score asked open_sandbox text_of".split()
