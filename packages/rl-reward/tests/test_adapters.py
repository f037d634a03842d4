from dataclasses import replace

import pytest

from rl_config import ConfigError
from rl_reward import Sample, Score
from rl_reward.graders import grader_of, gsm8k, math

VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    if extra_info.get("index") == "007":
        return {"score": bonus, "turns": extra_info["num_turns"], "pred": data_source.upper()}
    return solution_str == ground_truth

async def batched(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    assert (data_sources, ground_truths, kwargs) == (["mine", None], ["007", "007"], {})
    return [{"score": 0, "short": info["num_turns"] == 2} for info in extra_infos]
"""
SLIME = """
async def single(args, sample, **kwargs):
    from slime.utils.types import Sample
    assert isinstance(sample, Sample)
    assert (sample.prompt, sample.label, sample.tokens[-sample.response_length:]) == ("u:Q", ["007"], [4, 5])
    return {"points": args.scale * sample.metadata.get("n", 0), "cut": sample.status == Sample.Status.TRUNCATED}

async def grouped(args, samples):
    return [len(samples) / len(sample.response) for sample in samples]
"""


def test_verl_functions_single_and_batched(make_loop, score, tmp_path):
    (file := tmp_path / "r.py").write_text(VERL)
    loop = make_loop({"name": str(file), "kwargs": {"bonus": 3}}, f"{file}:batched")
    turns = [{"role": role, "content": ""} for role in ("assistant", "tool", "tool", "assistant")]
    row = {"data_source": "mine", "extra_info": {"index": "007"}, "ability": "math"}
    plain = Sample(prompt="Q", completion="007", answer="007", row={"extra_info": None})
    with pytest.raises(ConfigError, match=r"`compute_score` requires `answer`.*data\.answer_key"):
        loop.check([("line 1", replace(plain, answer=None))])
    loop.check([("line 1", replace(plain, answer=None)), ("line 2", plain)])
    assert score(loop, replace(plain, row=row, messages=turns), plain) == [
        Score(3, {"compute_score": 3, "turns": 4, "batched": 0, "short": 0}),
        Score(1, {"compute_score": 1, "acc": 1, "batched": 0, "short": 1}),
    ]


def test_slime_functions_by_dotted_path(make_loop, score, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rm.py").write_text(SLIME)
    monkeypatch.chdir(tmp_path)
    loop = make_loop({"name": "mine.rm.single", "kwargs": {"scale": 10, "reward_key": "points"}}, "mine.rm.grouped")
    sample = Sample(prompt="Q", text="u:Q", completion="A", answer=["007"], completion_ids=(4, 5), group=0)
    cut = replace(sample, truncated=True, row={"metadata": {"n": 2}})
    scores = score(loop, sample, replace(sample, group=1), cut, replace(sample, group=2, completion=""))
    assert [s.reward for s in scores] == [2, 1, 22, None]
    assert [s.metrics["cut"] for s in scores] == [0, 0, 1, 0]


def test_data_source_picks_the_grader_and_names_a_row_that_has_none(make_loop, score):
    def row(source, completion="", answer=1):
        return Sample(prompt="Q", completion=completion, answer=answer, row={"data_source": source})

    assert [grader_of(name) for name in ("openai/gsm8k", "aime24", "lighteval/MATH")] == [gsm8k, math, math]
    loop = make_loop("data_source")
    root = r"\boxed{\sqrt{4}}"
    assert [s.reward for s in score(loop, row("math_dapo", root, "2"), row("openai/gsm8k", root, "2"))] == [1, 0]
    with pytest.raises(ConfigError, match=r"line 2: .*'codeforces'.*reward\.functions"):
        loop.check([("line 1", row("math")), ("line 2", row("codeforces"))])


def test_files_with_relative_imports_verls_scorers_or_their_signature(make_loop, score, tmp_path):
    files = {
        "grading/__init__.py": "MARK = '####'",
        "grading/helper.py": "from . import MARK",
        "grading/inner/relative.py": "from ..helper import MARK\ndef compute_score(reply): return MARK in reply",
        "loose.folder/two.py": "VALUE = 2",
        "loose.folder/relative.py": "from .two import VALUE\ndef compute_score(): return VALUE",
        "wrapper.py": "from verl.utils.reward_score import default_compute_score as compute_score",
        "flexible.py": (
            "from verl.utils.reward_score import gsm8k\n"
            "def compute_score(output, ground_truth): return gsm8k.compute_score(output, ground_truth, 'flexible')"
        ),
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    loop = make_loop(*(str(tmp_path / name) for name, source in files.items() if "compute_score" in source))
    cases = [("#### 7", "openai/gsm8k"), ("So 7", "openai/gsm8k"), ("Answer: 8", "math_dapo")]
    samples = [Sample(prompt="Q", completion=text, answer="7", row={"data_source": source}) for text, source in cases]
    loop.check(("line 1", sample) for sample in samples)
    scores = score(loop, *samples)
    assert [[s.metrics[name] for name in loop.names] for s in scores] == [[1, 2, 1, 1], [0, 2, 0, 1], [0, 2, -1, 0]]
