import json
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_reward import Sample
from rl_reward.graders import exact_match, gsm8k, regex
from rl_reward.numerals import final_number

seeded = settings(derandomize=True, database=None, deadline=None)
CHATTER = " Next, 3 friends share 12 apples, so each has 4." * 500


def graded(pairs):
    return [Sample(prompt="Q", completion=completion, answer=answer) for completion, answer in pairs]


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("9 * 2 = 18\n#### 18", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18", True),
        (r"So $\boxed{18}$ in 2 days", 18, True),
        ("She has 3 left and makes $18.", "18", True),
        ("#### 1,000", "$1000", True),
        ("#### $1000", 1000.0, True),
        ("It is 1000.0", "1,000", True),
        (r"\boxed{\$1{,}000}", 1000, True),
        (r"\boxed{\textbf{1,\!000} \text{ m}^2}", 1000, True),
        (r"\boxed{9 \times 2 = 18}", 18, True),
        (r"\boxed{-\frac{1}{2}}", -0.5, True),
        ("#### **Answer:** 18, after 2 days", 18, True),
        ("It fell to -$5", -5, True),
        ("#### \N{MINUS SIGN}5", "#### -5", True),
        ("Take 16-3", 3, True),
        ("The sizes are 1,2,3", 3, True),
        ("#### .5", 0.5, True),
        ("#### 0", 0, True),
        ("#### 0.0000001", 1e-7, True),
        ("#### 1. Add\n#### 2. Double\n\\boxed{18}", 18, True),
        (r"I put it in \boxed{}: 18", 18, True),
        pytest.param("#### 18\n" + CHATTER, 18, True, id="hashes, then long text"),
        pytest.param(r"\boxed{18}" + CHATTER, 18, True, id="box, then long text"),
        ("#### 17\nOr is it 18", 18, False),
        ("18 or 19", 18, False),
        ("#### -18", 18, False),
        ("#### 180", 18, False),
        ("#### 18.5", 18, False),
        ("It is 1/2", 2, False),
        ("It is 0/0", 0, False),
        ("#### 9007199254740993", 9007199254740992, False),
        ("", 0, False),
    ],
)
def test_gsm8k(completion, answer, right):
    assert gsm8k(completion, answer) is right


def test_an_unreadable_reference_is_unscored(make_loop, score):
    scores = score(make_loop("gsm8k"), *graded(("#### 1", a) for a in [None, "", "many", float("nan"), [1], True]))
    assert {s.reward for s in scores} == {None}
    assert all("`gsm8k`" in s.error and "can't read the reference" in s.error for s in scores)


def test_gsm8k_agrees_with_the_publisher(make_loop, score):
    rows = map(json.loads, (Path(__file__).parent / "data/gsm8k/model_solutions.jsonl").read_text().splitlines())
    cases = [(v, row["ground_truth"]) for row in rows for v in row.values() if isinstance(v, dict)]
    scores = score(make_loop("gsm8k"), *graded((v["solution"], truth) for v, truth in cases))
    assert len(scores) == 200
    assert [s.reward for s in scores] == [v["is_correct"] for v, _ in cases]


def test_gsm8k_reads_huge_repetitive_text_within_the_limit(make_loop, score):
    units = ["9", "1,", ",111", "1/", "#", "#### ", " ", "\\boxed{", "\\boxed{{}", "{", "\\frac{1", "-", "."]
    texts = ["#### \\boxed{" + unit * (150_000 // len(unit)) for unit in units]
    assert {s.reward for s in score(make_loop("gsm8k", timeout=5), *graded((t, 7) for t in texts))} == {0}


@seeded
@given(
    value=st.decimals(-(10**12), 10**12, places=2) | st.integers().map(Decimal),
    style=st.sampled_from(["{:f}", "{:,f}", "${:,f}", "{:.3f}"]),
    form=st.sampled_from(["#### N", "\\boxed{N}", "so it is N.", "#### N\nThen 7 more", "\\boxed{N} and 7"]),
    before=st.text("abc 0123456789.,-$\n"),
)
def test_a_number_is_read_back_however_it_is_written(value, style, form, before):
    assert final_number(before + "\n" + form.replace("N", style.format(value))) == value


@seeded
@given(st.lists(st.sampled_from([*"019,.-/{}$= x٣", "####", "\\boxed{", "\\frac"])).map("".join))
def test_a_number_is_found_exactly_when_there_is_a_digit(text):
    assert (final_number(text) is not None) == any(map(str.isdecimal, text))


def test_math_works_through_the_loop_and_keeps_the_time_limit(make_loop, score, tmp_path):
    cases = [
        (r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{1+x}", r"From 2 steps, $\boxed{x+1}$.", 1),
        ("The answer is 18", "9 * $2 = $18\n#### 18", 1),
        (r"\boxed{18}" + CHATTER[:2000], 18, 1),
        ("No idea.", 18, 0),
        (r"\boxed{18}", " ", None),
        (r"\boxed{9^{9^{9^{9}}}}", 18, None),
    ]
    # Hurry math-verify's own alarm: if it were set, it would call the last answer wrong before the limit.
    (tmp_path / "hurry.py").write_text(
        "import signal\nsignal.alarm = lambda s: signal.setitimer(signal.ITIMER_REAL, s / 10)\ndef zero(): return 0"
    )
    scores = score(make_loop("math", f"{tmp_path}/hurry.py:zero", timeout=2), *graded(case[:2] for case in cases))
    assert [s.reward for s in scores] == [case[2] for case in cases]
    assert "time limit" in scores[-1].error


def test_exact_match_ignores_only_surrounding_space():
    assert exact_match(" Paris\n", "Paris ")
    assert exact_match("18", 18)
    assert not exact_match("paris", "Paris")
    with pytest.raises(ValueError, match="reference"):
        exact_match("None", None)


def test_regex_searches_and_compares_the_last_answer_group():
    assert regex("a <b>x</b> c", "<(b|i)>.*</b>", "other")
    assert not regex("a <b>x</b>", "^<b>")
    tagged = "<a>(?P<answer>.*?)</a>"
    assert regex("<a>1</a> <a> 2 </a>", tagged, 2)
    assert not regex("<a>1</a> <a>2</a>", tagged, 1)
    assert not regex("2", tagged, 2)
