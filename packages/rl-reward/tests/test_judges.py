import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_config import ConfigError, JudgeConfig, RewardConfig, RewardModelConfig
from rl_reward import RewardLoop, Sample
from rl_reward.judges import Judge

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
WORDS = {"scores": {"good": 1, "not good": 0, "A+": 2}}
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
        (WORDS, "Good start, but NOT GOOD.", False, 0),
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
    form=st.sampled_from(["N", "Score: N.", "**N**", "N/10", "N out of 100", '{"score": N}']),
    before=st.text("abc 0123456789.,-/\n"),
)
def test_the_last_number_is_read_back(value, form, before):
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


def test_a_column_that_the_template_names_must_be_in_each_row():
    sample = Sample(prompt="Q", completion="", row={"rubrik": 1})
    with pytest.raises(ConfigError, match=r"`judge` requires `rubric`.*line 3.*rubrik.*\{\{rubric\}\}"):
        loop(prompt="{completion} {rubric}").check([("line 3", sample)])
    assert "requires `answer`" in judge("{completion} {answer}").question(sample).error
