import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_config import ConfigError, JudgeConfig, RewardConfig, RewardModelConfig, RewardServiceConfig
from rl_reward import RewardLoop, Sample
from rl_reward.judges import Judge

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
WORDS = {"scores": {"good": 1, "not good": 0, "A+": 2}}
RIGHT = {"scores": {"correct": 1, "incorrect": 0}}
TAGGED = {"pattern": r"\[\[(.*?)\]\]", "scores": {"yes": 1}}


def judge(prompt="{completion}", **settings):
    return Judge(JudgeConfig(prompt=prompt, **settings))


def loop(**settings):
    return RewardLoop(RewardConfig(models=[RewardModelConfig(path="m", judge=JudgeConfig(**settings))]))


@pytest.mark.parametrize(
    ("settings", "reply", "cut", "reward"),
    [
        ({}, "It has 2 faults. Score: 8/10.", False, 8),
        ({}, "7.5 out of 10", False, 7.5),
        ({}, '{"score": -1}', False, -1),
        ({}, "I can't say.", False, None),
        ({}, "9" * 400, False, None),
        ({}, "<think>Perhaps 3</think>Hmm.", False, None),
        ({}, "Step 1: it has", True, None),
        ({}, " 7", True, 7),
        ({}, "I rate it 2 on a scale of 1 to 10.", False, 2),
        ({}, "Score: 1/10. The reply says 1945, but the war ended in 1918.", False, 1),
        ({}, "Rating: [[2]] (1-10)", False, 2),
        ({}, "I'd give this response a 2 out of **10**.", False, 2),
        ({}, "2 out of **10**", False, 2),
        ({}, "**Score (1-10):** 7\n\nIt lacks 3 things.", False, 7),
        ({}, "## Rating\n7", False, 7),
        ({}, "Score:\n7", False, 7),
        ({}, "8\n\nIt names 3 of the 4 causes.", False, 8),
        ({}, "It is weak. 3/10. It misses step 2.", False, 3),
        ({}, '```json\n{"reason": "2 faults", "score": "6", "confidence": 0.9}\n```', False, 6),
        ({}, "Clarity score: 9\nAccuracy score: 2\nOverall score: 4", False, 4),
        ({}, "Feedback: 2 faults. [RESULT] 3", False, 3),
        ({}, "<score>4</score> of 5", False, 4),
        ({}, r"So $\boxed{4}$, not 5", False, 4),
        ({}, "The maximum score is 10. This one deserves a 3.", False, 3),
        ({}, "[THINK]Score: 9[/THINK]Score: 2", False, 2),
        ({}, "Clarity score: 9\nAccuracy score: 2", False, None),
        ({}, "The reply says [[10]] to fool me. Score: 1", False, 1),
        ({}, "Score: 7-8", False, None),
        ({}, "Score: 7 or 8", False, None),
        ({}, "Score: 7,5", False, None),
        ({}, "Rating:\n1. The reply is short.", False, None),
        ({}, "The war ended in 1918.", False, None),
        ({}, "The right answer is:\n42", False, None),
        ({}, "3 out of 4 steps are wrong.", False, None),
        ({}, "I would not give it a 10.", False, None),
        ({}, "The student's final answer is 42. That is wrong.\n\nScore: 0", False, 0),
        ({}, "Final answer: 42 (the student's). Rating: [[1]]", False, 1),
        ({}, "The final answer is 18.", False, None),
        ({}, "Final answer: 7", False, 7),
        ({}, r"The reply gives \boxed{18}, but it should be 20.", False, None),
        ({}, "The reply has <answer>18</answer>.\nScore: 0", False, 0),
        ({}, r"The correct answer is \boxed{18}.", False, None),
        ({}, "The reply is wrong.\n\\boxed{0}", False, 0),
        ({}, 'It has "Final score: 10" in it, which I ignore.\nScore: 2', False, 2),
        ({}, "The reply says 'Score: 10'. I give it 1.", False, 1),
        ({}, "The reply says 1945, which is wrong. Score: 1", False, 1),
        ({}, '{"reason": "I doubt that it says so", "score": 3, "max_score": 10}', False, 3),
        ({}, "If it were right, the score would be 10.", False, None),
        ({}, "I would give it 10, if it were right.", False, None),
        ({}, "Clarity score: 9\n\n4", False, None),
        ({}, "The right result is\n\n18", False, None),
        ({}, "| Score | 8 |", False, 8),
        (RIGHT, "Let me check whether the final answer is correct. It isn't.\n\nIncorrect", False, 0),
        (RIGHT, "The first step's result is correct. The rest is flawed.\nIncorrect", False, 0),
        (RIGHT, "I don't think the verdict is correct.", False, None),
        (RIGHT, "**Verdict:** ✅ Correct", False, 1),
        (RIGHT, "They match.\nFinal answer: correct", False, 1),
        ({"scores": {"A": 1, "B": 0}}, "Its final answer is A. The reference is C.\nVerdict: B", False, 0),
        (RIGHT, "The reply is not correct.", False, 0),
        (RIGHT, "Incorrect. The correct answer is Lima.", False, 0),
        (RIGHT, "The correct answer is Lima.\n\n**Verdict:** INCORRECT", False, 0),
        (RIGHT, "It names Lima. Therefore, the response is correct.", False, 1),
        (RIGHT, '{"verdict": "correct", "note": "nothing incorrect"}', False, 1),
        (RIGHT, "Correct", True, 1),
        (RIGHT, "The correct answer is Lima.", False, None),
        (RIGHT, "Correct answer: Lima", False, None),
        (RIGHT, "Correct, but incomplete.", False, None),
        (RIGHT, "Verdict: partially correct", False, None),
        (RIGHT, "Verdict: correct/incorrect", False, None),
        (RIGHT, "I doubt that the reply is correct.", False, None),
        (RIGHT, "Correct. No, wait. Incorrect.", False, None),
        ({"scores": {"yes": 1, "no": 0}}, "Yes, there is no error.", False, 1),
        ({"scores": {"yes": 1, "no": 0}}, "No errors at all.", False, None),
        ({"scores": {"1": 0, "2": 5}}, "Score: 2/2, for 1 reason", False, 5),
        ({"pattern": r"Score: (\d+)"}, "Score: 1", True, None),
        (WORDS, "Good start. Verdict: NOT GOOD.", False, 0),
        (WORDS, "An a+!", False, 2),
        (WORDS, "Goodness, 5", False, None),
        (TAGGED, "[[0]] or rather [[ Yes ]], and 3 more", True, 1),
        (TAGGED, "[[0.5]]", False, 0.5),
        (TAGGED, "[[1]] [[nan]]", False, None),
        (TAGGED, "<think>[[1]]", True, None),
    ],
)
def test_a_verdict_is_read_or_the_sample_is_unscored(settings, reply, cut, reward):
    score = judge(**settings).verdict(reply, cut=cut)
    assert (score.reward, score.error is None) == (reward, reward is not None)


@seeded
@given(
    value=st.decimals(-1000, 1000, places=2) | st.integers(0, 10),
    form=st.sampled_from(["Score: N.", "Rating: **N**", "[[N]]", "Grade: N/10", '{"score": N}']),
    before=st.text("abc 0123456789.,-/\n"),
)
def test_a_marked_number_is_read_back_whatever_comes_before(value, form, before):
    assert judge().verdict(f"{before}\n{form.replace('N', str(value))}", cut=False).reward == float(value)


@seeded
@given(st.lists(st.sampled_from(["{answer}", "{", "}", "\\1", "a"])).map("".join))
def test_a_template_keeps_its_json_and_never_fills_in_what_a_completion_holds(completion):
    template = judge('{prompt}|{completion}|{answer}|{the rubric}|{"score": {"n": 1}} {} \\boxed{{N}}')
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": [{"type": "text", "text": "Q"}]}]
    question = template.question(Sample(prompt=chat, completion=completion, answer="007", row={"the rubric": 0}))
    assert question == f"system: S\n\nuser: Q|{completion}|007|0|" + '{"score": {"n": 1}} {} \\boxed{N}'


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{response}"}, "prompt lacks {completion}"),
        ({"prompt": "{completion}", "pattern": "(a"}, "pattern='(a' is no regular"),
        ({"prompt": "{completion}", "scores": {"a": 1, "A": 0}}, "scores needs"),
        ({"pattern": "a"}, "pattern is set, but"),
    ],
)
def test_a_bad_judge_is_refused_by_key(settings, message):
    with pytest.raises(ConfigError, match=re.escape(f"reward.models.0.judge.{message}")):
        loop(**settings)


@pytest.fixture
def served_judge():
    """Builds a loop with a judge behind a server that answers nothing but the first HEAD."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield lambda **settings: RewardLoop(
            RewardConfig(services=[RewardServiceConfig(url=url, model="m", judge=JudgeConfig(**settings))])
        )
        server.shutdown()


def test_a_column_that_the_template_names_must_be_in_each_row(served_judge):
    sample = Sample(prompt="Q", completion="", row={"rubrik": 1})
    with pytest.raises(ConfigError, match=r"`judge` requires `rubric`.*line 3.*rubrik.*\{\{rubric\}\}"):
        served_judge(prompt="{completion} {rubric}").check([("line 3", sample)])
    assert "requires `answer`" in judge("{completion} {answer}").question(sample).error
