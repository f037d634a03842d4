import json
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_reward import Sample
from rl_reward.graders import exact_match, gsm8k, math, regex
from rl_reward.graders.numerals import final_number
from rl_reward.graders.references import UnreadableReference

seeded = settings(derandomize=True, database=None, deadline=None)
CHATTER = " Next, 3 friends share 12 apples, so each has 4." * 500
UNREADABLE = [None, "", "many", float("nan"), [], [[1]], True, "#DIV/0!", "12,5", "3:45", r"2\sqrt{3}", "1 000", "2x"]
UNREADABLE += ["3 or 4", "2 hours 30 minutes", "x^2", "H2O", "2024-01-05", "(1, 2)", r"\frac{\pi}{2}", "1.234,5", "5k"]
UNREADABLE += ["2½", "5M", "at least 5"]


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
        ("The sizes are 1, 2, 3", 3, True),
        ("It is 12,5", 5, False),
        ("#### 12,5", 12, False),
        ("At 7:45", 45, False),
        ("#### 3:00 pm", 3, True),
        ("#### 18 or 19", 18, False),
        ("#### 1. Setup\nSo it is 5.", 5, True),
        ("#### 9 * 2 = 18", 18, True),
        ("#### 9 * 2 = 18", 9, False),
        (r"\boxed{18 \text{ or } 19}", 18, False),
        (r"\boxed{2\sqrt{3}}", 2, False),
        (r"So $2\sqrt{3}$", 3, False),
        ("It is 2^3", 3, False),
        (r"\boxed{18} or rather \boxed{x}", 18, False),
        (r"\boxed{\text{18 dollars}}", "18 dollars", True),
        (r"\boxed{25\%}", "25%", True),
        (r"\boxed{90^\circ}", 90, True),
        (r"\boxed{1\frac{1}{2}}", "1 1/2", True),
        ("It is 1 1/2 cups", 0.5, False),
        ("It is **$18**.", "The answer is 18.", True),
        ("<answer>18</answer> in 2 days", 18, True),
        ("0.00001", "1e-05", True),
        ("5", "1e-05", False),
        (r"\boxed{3.2 \times 10^{-19}}", 3.2e-19, True),
        ("#### 5 million", 5, False),
        ("#### $1.5 million", "1,500,000", True),
        ("#### 0.3", 0.1 + 0.2, True),
        ("#### 7", ["", "8", 7], True),
        ("#### 78", [7, 8], False),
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
        ("18 or 19", 19, False),
        ("It is between 17 and 18.", 18, False),
        ("The answer is not 18.", 18, False),
        ("<answer>16, 17, 18</answer>", 18, False),
        (r"\boxed{17} or \boxed{18}", 18, False),
        (r"\boxed{18} \boxed{18.0}", 18, True),
        ("#### 17 (or 18)", 17, False),
        ("#### 17 18 19", 17, False),
        ("#### 17\N{EN DASH}18", 17, False),
        ("It is \N{EN DASH}18", -18, True),
        ("It is negative 18", -18, True),
        ("Take 20 minus 18", 18, True),
        (r"\boxed{- 18}", -18, True),
        (r"\boxed{±18}", 18, False),
        (r"\boxed{x >= 18}", 18, False),
        (r"\boxed{\text{at least } 18}", 18, False),
        (r"\boxed{18!}", 18, False),
        ("#### 2½", 2, False),
        ("#### 2 and a half", 2, False),
        ("#### 2M", 2, False),
        ("#### 2m", 2, True),
        ("#### 10⁶", 10, False),
        ("It is 1 000", 0, False),
        ("#### 1\N{NARROW NO-BREAK SPACE}000", 1000, True),
        ("**Answer: 18**\n\nChecked in 2 ways.", 18, True),
        ("Answer: 16 - 7 = 9 eggs\nThey make $18.", 18, True),
        ("The answer is 18 eggs in 7 days.", 18, True),
        ("The answer is 17 but it should be 18.", 18, True),
    ],
)
def test_gsm8k(completion, answer, right):
    assert gsm8k(completion, answer) is right


def test_an_unreadable_reference_is_unscored(make_loop, score):
    scores = score(make_loop("gsm8k"), *graded(("#### 1", a) for a in UNREADABLE))
    assert {(s.reward, s.failed) for s in scores} == {(None, False)}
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
def test_a_text_without_a_digit_equals_no_number(text):
    number = final_number(text)
    assert number is None or number.is_nan() or any(map(str.isdecimal, text))


MATH = r"""
\frac{1}{3^{60}}            | \boxed{\frac{1}{3^{61}}}                    | 0
\frac{1}{3^{60}}            | \boxed{3^{-60}}                             | 1
0.0000002                   | \boxed{0.0000004}                           | 0
0.0000002                   | \boxed{0}                                   | 0
0.0000002                   | \boxed{2 \times 10^{-7}}                    | 1
3.2 \times 10^{-19}         | \boxed{4.8 \times 10^{-19}}                 | 0
3.2 \times 10^{-19}         | \boxed{3.2e-19}                             | 1
6.02e23                     | \boxed{6.02 \cdot 10^{23}}                  | 1
(1, 0.0000002)              | \boxed{(1, 0.0000004)}                      | 0
x = 0.0000002               | \boxed{x = 0.0000004}                       | 0
\frac{x}{3^{60}}            | \boxed{\frac{x}{3^{61}}}                    | 0
\frac{1}{3}                 | \boxed{0.333333}                            | 1
\frac{1}{3}                 | \boxed{0.33}                                | 0
\sqrt{2}                    | \boxed{1.414214}                            | 1
1000000                     | \boxed{1000000.5}                           | 0
615                         | \boxed{610}. No, wait. It is \boxed{615}    | 1
610                         | \boxed{610}. No, wait. It is \boxed{615}    | 0
615                         | \boxed{610} or \boxed{615}                  | 0
615                         | \boxed{615 \text{ or } \frac{1}{2}}         | 0
615                         | \boxed{615} \boxed{615}                     | 1
615                         | The final answer is 615. I hope. \boxed{6}  | 0
-1, 2                       | $x = \boxed{2}$ and $x = \boxed{-1}$        | 1
1e-3                        | \boxed{0.001}                               | 1
0.001                       | The answer is 1e-3                          | 1
1                           | The answer is 1e-3                          | 0
listen                      | \boxed{silent}                              | 0
listen                      | \boxed{\text{Listen}}                       | 1
\text{even}                 | The answer is **even**.                     | 1
no                          | \boxed{on}                                  | 0
New York                    | \boxed{\text{new york}}                     | 1
xy                          | \boxed{yx}                                  | 1
\text{(C)}                  | \boxed{C}                                   | 1
C                           | \boxed{\textbf{(C)}}                        | 1
C                           | \boxed{B}                                   | 0
204_5                       | \boxed{204_6}                               | 0
204_5                       | \boxed{204_{5}}                             | 1
204_5                       | So it is $204_5$ in all.                    | 1
204_5                       | \boxed{204_{\text{five}}}                   | 1
204                         | \boxed{204_6}                               | 0
1A_{16}                     | \boxed{A1_{16}}                             | 0
5                           | \boxed{5 \text{ million}}                   | 0
5                           | The answer is 5 million.                    | 0
5                           | \boxed{5 \text{ hundred}}                   | 0
5,000,000                   | \boxed{5 \text{ million dollars}}           | 1
5                           | \boxed{5 \text{ cm}^2}                      | 1
3                           | \boxed{3 \text{ hours } 15 \text{ min}}     | 0
2t                          | \boxed{2}                                   | 0
2t                          | \boxed{t + t}                               | 1
2                           | \boxed{2ab}                                 | 0
x + h                       | \boxed{h + x}                               | 1
12,5                        | \boxed{5}                                   | 0
12,5                        | \boxed{12,5}                                | 1
1,3                         | \boxed{1, 3}                                | 1
3:45                        | \boxed{3:45}                                | 1
3:45                        | \boxed{7:45}                                | 0
3:45                        | We meet at 3:45 today.                      | 1
10\%                        | \boxed{10}                                  | 1
90^\circ                    | \boxed{90}                                  | 1
\$18.90                     | \boxed{18.9}                                | 1
10,\!080                    | \boxed{10080}                               | 1
(-\infty, 3]                | \boxed{\left(-\infty, 3\right]}             | 1
6 - 5i                      | \boxed{-5i + 6}                             | 1
y = 2x + 3                  | \boxed{y = 3 + 2x}                          | 1
\begin{pmatrix} 1 \\ 0.5 \end{pmatrix} | \boxed{\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}} | 1
$\frac{1}{2}$               | <answer>0.5</answer> and 7                  | 1
12                          | <answer>So it is 12</answer>                | 1
12                          | #### 12 apples in all                       | 1
23                          | \boxed{2 3}                                 | 0
5                           | \boxed{5\text{ or more}}                    | 0
5                           | \boxed{5\text{ Or Fewer}}                   | 0
5                           | \boxed{\text{at least }5}                   | 0
5                           | \boxed{\text{more than } 5}                 | 0
5 \text{ cm}                | \boxed{5 \text{ m}}                         | 0
5 \text{ cm}                | \boxed{5 \text{ centimeters}}               | 1
4:30 \text{ p.m.}           | \boxed{4:30 \text{ a.m.}}                   | 0
4:30 \text{ p.m.}           | \boxed{4:30\text{ PM}}                      | 1
The answer is 18.           | \boxed{18}                                  | 1
1 1/2                       | \boxed{1.5}                                 | 1
12                          | \boxed{\textbf{12}}                         | 1
18                          | It is 17 or 18.                             | 0
18                          | The answer is not 18.                       | 0
18                          | The answer is negative 18                   | 0
-18                         | The answer is negative 18                   | 1
5 \text{ cm}                | \boxed{5 \text{ cm}^2}                      | 0
"""


@pytest.mark.parametrize("case", MATH.strip().splitlines())
def test_math(case):
    answer, reply, right = map(str.strip, case.split(" | "))
    assert math(reply, answer) is (right == "1")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{5,12}", "12,5"),
        (r"\boxed{\frac{1}{15}}", "3:45"),
        ("", "$ $"),
        ("1", r"\frac{1"),
        ("N/A", "N/A"),
        (r"\boxed{7}", '["7", "8"]'),
    ],
)
def test_math_rewards_no_other_reading_of_a_reference(reply, answer):
    with pytest.raises(UnreadableReference):
        math(reply, answer)


@pytest.mark.parametrize("grader", [gsm8k, math])
def test_a_cut_off_reply_needs_a_whole_marked_answer(grader):
    whole = [r"\boxed{7} and so", "#### 7\nNow", "#### 7 is what", "<answer>7</answer>"]
    assert all(grader(reply, ["7"], truncated=True) for reply in whole)
    assert not any(grader(reply, 7, truncated=True) for reply in ["7+", "It is 7", r"\boxed{7", "#### 7", "#### 7."])


def test_math_takes_one_answer_from_a_reply():
    assert [math("**Answer: 18**\n\n(checked in 2 ways)", answer) for answer in (18, 2)] == [True, False]


def test_exact_match_takes_a_cut_off_sample_only_if_it_is_one_token(make_loop, score):
    samples = [
        Sample(prompt="Q", completion="12", answer="12", completion_ids=ids, truncated=cut)
        for ids, cut in [([1, 2], True), ([12], True), ([1, 2, 0], False)]
    ]
    assert [s.reward for s in score(make_loop("exact_match"), *samples)] == [0, 1, 1]


def test_a_stop_string_is_no_part_of_an_exact_match(make_loop, score):
    texts = ["12\nQ:", "12\nQ: What", "12", "125\nQ:", "12 or 13\nQ:", "12\n13\n"]
    samples = [Sample(prompt="Q", completion=text, answer="12", stops=["\nQ: ", "\n"]) for text in texts]
    assert [s.reward for s in score(make_loop("exact_match"), *samples)] == [1, 1, 1, 0, 0, 0]


def test_graders_read_only_the_reply_whatever_the_columns_are(make_loop, score):
    tagged = {"name": "regex", "kwargs": {"pattern": r"(?P<answer>\d+)"}}
    thought = {"name": "regex", "kwargs": {"pattern": r"(?s)\A<think>.*</think>"}}
    texts = [r"<think>\boxed{12}", r"<think>\boxed{12}</think>15", r"\boxed{15}</think> 12", "[THINK]1[/THINK]12"]
    samples = [Sample(prompt="Q", completion=text, answer="12", row={"reply": "12"}) for text in texts]
    samples.append(Sample(prompt="Q", completion="12", reply="", thinking="12", answer="12"))
    scores = score(make_loop("gsm8k", "exact_match", tagged, thought), *samples)
    assert [list(s.metrics.values()) for s in scores] == [
        [0, 0, 0, 0],
        [0, 0, 0, 1],
        [1, 1, 1, 0],
        [1, 1, 1, 0],
        [0, 0, 0, 0],
    ]


def test_unreadable_references_are_reported_with_their_rows(make_loop, caplog):
    rows = [(f"line {number}", sample) for number, sample in enumerate(graded(("", a) for a in [1, " ", "3:45"]), 1)]
    make_loop("gsm8k", "exact_match", {"name": "regex", "kwargs": {"pattern": "a"}}).check(rows)
    numbers, texts = caplog.messages
    assert all(part in numbers for part in ("`gsm8k`", "2 of 3 rows", "line 2: ' '", "line 3: '3:45'"))
    assert all(part in texts for part in ("`exact_match`", "1 of 3 rows", "line 2"))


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
    assert [s.failed for s in scores[-2:]] == [False, True]


def test_exact_match_ignores_only_surrounding_space():
    assert exact_match(" Paris\n", "Paris ")
    assert exact_match("18", 18)
    assert not exact_match("paris", "Paris")
    assert exact_match("NYC", ["New York", "NYC"])
    for blank in (None, "", [" "]):
        with pytest.raises(UnreadableReference):
            exact_match("", blank)


def test_regex_searches_and_compares_the_last_answer_group():
    assert regex("a <b>x</b> c", "<(b|i)>.*</b>", "other")
    assert not regex("a <b>x</b>", "^<b>")
    tagged = "<a>(?P<answer>.*?)</a>"
    assert regex("<a>1</a> <a> 2 </a>", tagged, 2)
    assert not regex("<a>1</a> <a>2</a>", tagged, 1)
    assert not regex("2", tagged, 2)
