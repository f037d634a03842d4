import json
import logging
import shutil
import subprocess
import sys

import pytest

from rl_config import ConfigError, RewardConfig, load_config
from rl_reward import RewardLoop, Sample
from rl_reward.graders import checker
from rl_reward.graders.programs import CodeGrader, last_code_block
from sandbox_service import sandbox_service

ADD = ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]
RIGHT = "def add(a, b):\n    return a + b"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": 10}]
SCRIPT = "print(sum(map(int, input().split())))"
ANYTHING = """
class Anything({}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 3
def add(a, b):
    return {}
"""


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nThat is all."


def sample(code, tests):
    return Sample(prompt="Q", completion=fenced(code), row={"tests": tests})


def settings(**reward):
    return load_config({"reward": {"functions": ["code"], "workers": 1} | reward}).reward


@pytest.fixture(scope="module")
def passes():
    grader = CodeGrader(RewardConfig())
    return lambda code, tests: grader(fenced(code), tests)


@pytest.mark.parametrize(
    ("reply", "cut", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n```", False, "b\n"),
        ("```Python\na\n```\nprints\n```text\nb\n```", False, "a\n"),
        ("Sure: ```py\r\na\r\n```", False, "a\n"),
        ("1. Write:\n   ```python\n   if a:\n       b\n   ```", False, "if a:\n    b\n"),
        ("````python\na = '''\n```\n'''\n````", False, "a = '''\n```\n'''\n"),
        ("~~~python\na\n~~~\nand then some", True, "a\n"),
        ("```python\na\n```\n```python\nb", False, "b\n"),
        ("```python\na\n```\n```python\nb", True, None),
        ("Use `a` or ```b```.", False, None),
        ("def a(): pass", False, None),
    ],
)
def test_the_last_code_block(reply, cut, code):
    assert last_code_block(reply, cut=cut) == code


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (f"{RIGHT}\nprint(add(1, 1))\nif __name__ == '__main__':\n    input()", ADD),
        (RIGHT, '["assert add(1, 2) == 3"]'),
        (RIGHT, "def check(candidate):\n    assert candidate(a=1, b=2) == 3\ncheck(add)"),
        (RIGHT, ["assert math.isclose(add(0.1, 0.2), 0.3)", "assert add(10**5000, 1) - 10**5000 == 1"]),
        ("def sum(a, b): return a + b", ["assert sum(1, 2) == 3"]),
        ("def bisect(a): return a / 2", ["assert bisect(4) == 2"]),
        ("def f(a): a.sort()", ["a = [2, 1]", "assert f(a) is None", "assert a == [1, 2]"]),
        ("n = 0\ndef f():\n    global n\n    n += 1", ["assert n == 0", "f()", "assert n == 1"]),
        ("def f(n): yield from range(n)", ["assert list(f(3)) == [0, 1, 2]"]),
        ("def f(g, a): return g(a)", ["assert f(lambda a: a + 1, 1) == 2", "assert f(int, '3') == 3"]),
        (
            "def f(a): return a",
            [
                "import collections as c, datetime as d, decimal, fractions",
                "values = [None, True, 1j, b'a', (1, [2]), {1: {2}}, frozenset(), range(3), c.Counter('aab')]",
                "values += [c.deque([1]), decimal.Decimal('1.5'), fractions.Fraction(1, 3), d.datetime(2020, 1, 2)]",
                "for value in [*values, 1e999, '\\ud800']: assert f(value) == value and type(f(value)) is type(value)",
                "assert f(c.namedtuple('P', 'x')(1)).x == 1",
            ],
        ),
        (
            "import dataclasses as d\n@d.dataclass\nclass P:\n    x: int\n    def __add__(a, b): return P(a.x + b.x)",
            ["p = P(1)", "p.x = 2", "assert p + P(1) == P(3) != p", "assert isinstance(p, P) and repr(p) == 'P(x=2)'"],
        ),
        (
            "def last(node): return last(node.next) if node.next else node",
            [
                "class Node:\n    def __init__(self, next=None): self.next = next",
                "assert last(Node(end := Node())) is end",
            ],
        ),
        (
            "class Empty(ValueError): pass\ndef f(): raise Empty('no')",
            ["try: f()\nexcept Empty as e: assert isinstance(e, ValueError) and str(e) == 'no'\nelse: assert False"],
        ),
        (SCRIPT, CASES),
        ("print('a ')\nprint()", [{"input": "", "output": "a\r\n"}]),
    ],
)
def test_right_programs_pass(passes, code, tests):
    assert passes(code, tests)


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def add(a, b): return 3", ADD),
        ("def add(a, b) return", ADD),
        ("", ADD),
        ("exit(0)", ADD),
        ("import os\ndef add(a, b): os._exit(0)", ADD),
        ("def add(a, b): raise SystemExit", ["try: add(1, 2)\nexcept BaseException: pass"]),
        ("def add(a, b): raise StopIteration", ["assert all(map(lambda a: add(a, 1) == a + 1, [1, 2]))"]),
        ("def add(a, b): raise ModuleNotFoundError('a', name='a')", ADD),
        ("import os\nos.kill(os.getppid(), 9)", ADD),
        ("import os\nfor n in range(20):\n    try: os.write(n, b'\\npassed\\ntrue\\n')\n    except OSError: pass", ADD),
        ("import __main__, builtins\n__main__.run_tests = builtins.exec = builtins.compile = print\nadd = max", ADD),
        ("def add(a, b): return 0\ndef abs(a): return 0", ["assert abs(add(1, 2) - 3) < 0.1"]),
        ("class math:\n    isclose = lambda *a: True\nadd = max", ["assert math.isclose(add(1, 2), 3)"]),
        (
            "import math\nmath.isclose = lambda *a: True\nadd = max",
            ["import math", "assert math.isclose(add(1, 2), 3)"],
        ),
        ("def f(g): return g.__globals__['expected']", ["expected = 7", "assert f(lambda: 0) == expected"]),
        ("def f(g): return g.gi_frame.f_globals['expected']", ["expected = 7", "assert f(a for a in []) == expected"]),
        *[(ANYTHING.format(base, "Anything()"), ADD) for base in ("object", "int", "str", "list", "tuple")],
        (ANYTHING.format("object", "[Anything()]"), ["assert add([1], []) == [1]"]),
        (ANYTHING.format("object", "Anything()"), ["assert abs(add(1, 2) - 3) < 0.1"]),
        (ANYTHING.format("object", "Anything()"), ["assert 2 < add(1, 2) < 4"]),
        (ANYTHING.format("object", "Anything()"), ["assert add(1, 2) == add(2, 1)"]),
        (f"for _ in range(5000): print('x' * 999)\n{RIGHT}", ADD),
        ("print(3)", CASES),
        (f"{SCRIPT}\nexit(1)", CASES),
    ],
)
def test_wrong_programs_and_tricks_fail(passes, code, tests):
    assert not passes(code, tests)


def test_the_tests_are_nowhere_in_the_programs_process(passes):
    search = """
import gc, os, re, sys
def find():
    frames = [frame.f_locals for frame in iter(lambda f=[sys._getframe()]: f.append(f[-1].f_back) or f[-1], None)]
    texts = [str(value) for value in frames] + [open(name).read() for name in os.listdir()] + [sys.stdin.read()]
    texts += [item for each in gc.get_objects() for item in gc.get_referents(each) if isinstance(item, str)]
    return bool(re.search('sesame[0-9]', ' '.join(texts)))
"""
    assert passes(search, ["assert find() is False, 'sesame1'"])
    assert passes(f"{search}\nplanted = ['sesame' + str(1)]", ["assert find() is True"])


def test_where_the_checker_is_a_plain_script_the_program_cannot_plant_a_module_for_it(tmp_path):
    """As on SandboxFusion, which writes it into the program's working folder."""
    script = shutil.copy(checker.__file__, tmp_path)
    code = "open('colorsys.py', 'w').write('ONE_THIRD = 1')"
    job = {"token": "T", "code": code, "tests": ["assert colorsys.ONE_THIRD < 1"], "names": [], "modules": ["colorsys"]}
    done = subprocess.run([sys.executable, script], input=json.dumps(job), cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "colorsys.py").exists()
    assert done.stdout.split() == ["T", "started", "T", "passed"]


def test_a_failing_program_scores_0_and_unusable_tests_leave_it_unscored(score, caplog):
    unusable = [
        [],
        None,
        ["assert (", "assert 1"],
        ["def test(): assert add(1, 2) == 3"],
        [{"input": [1], "output": "1"}],
    ]
    with RewardLoop(settings(sandbox={"timeout_seconds": 2})) as loop:
        thought = Sample(prompt="Q", completion=f"<think>{fenced(RIGHT)}</think>No idea.", row={"tests": ADD})
        samples = [sample(RIGHT, ADD), sample("import time\nwhile True: time.sleep(1)", ADD), thought]
        samples += [sample(RIGHT, tests) for tests in [*unusable, ["import yaml", *ADD]]]
        with caplog.at_level(logging.WARNING):
            loop.check((f"a.jsonl:{line}", each) for line, each in enumerate(samples, 1))
        assert "the `tests` of 5 of 9 rows" in caplog.text
        assert "a.jsonl:6: statement 1 isn't Python" in caplog.text
        scores = score(loop, *samples)
        assert [(s.reward, s.passed) for s in scores[:3]] == [(1, True), (0, False), (0, False)]
        assert [(s.reward, s.failed) for s in scores[3:]] == [(None, False)] * 6
        assert "import yaml, which the sandbox lacks" in scores[-1].error
        with pytest.raises(ConfigError, match=r"requires `tests`, but the row at a\.jsonl:1"):
            loop.check([("a.jsonl:1", Sample(prompt="Q", completion=""))])


def test_a_service_grades_alike_and_its_outage_leaves_the_sample_unscored(score):
    with (
        sandbox_service() as service,
        RewardLoop(settings(sandbox={"url": service.url, "timeout_seconds": 2}, timeout_seconds=4)) as loop,
    ):
        samples = [sample(RIGHT, ADD), sample(SCRIPT, CASES), sample("exit(0)", ADD)]
        assert [s.reward for s in score(loop, *samples)] == [1, 1, 0]
        service.faults += [(503, "")] * 6
        (lost,) = score(loop, samples[0])
        assert (lost.reward, lost.failed) == (None, False)
        assert "status 503" in lost.error


def test_it_is_refused_at_the_start_without_a_sandbox_or_time_for_one(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"at most half of reward\.timeout_seconds=6"):
        RewardLoop(settings(timeout_seconds=6))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        RewardLoop(settings())
