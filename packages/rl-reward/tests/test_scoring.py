import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import pytest

from rl_config import ConfigError, RewardConfig
from rl_reward import Sample, Score
from rl_reward.conventions import Convention
from rl_reward.coverage import Coverage
from rl_reward.passing import pass_sources

CHAT = [{"role": "user", "content": "Q"}]
REPLY = [{"role": "assistant", "content": "A"}]


def rows(*columns):
    return [
        (f"t.jsonl, line {i}", Sample(prompt="Q", completion="", answer=row.get("gold"), row=row))
        for i, row in enumerate(columns, 1)
    ]


def test_native_functions_get_what_they_name(make_loop, score):
    row = {"level": 2, "completion": "from the data"}
    everything = {"prompt": "Q", "completion": "A", "answer": 7, "messages": CHAT + REPLY, "row": row, "level": 2}
    everything |= {"thinking": "", "reply": "A", "truncated": False, "completion_ids": []}
    loop = make_loop(
        lambda **given: given == everything, lambda messages, level, absent=5: level * absent + len(messages)
    )
    sample = Sample(prompt="Q", completion="A", answer=7, row=row)
    text, chat = score(loop, sample, replace(sample, prompt=CHAT * 2))
    assert text == Score(13, {"lambda": 1, "lambda_2": 12})
    assert chat.metrics["lambda_2"] == 13


def test_only_finite_numbers_are_scores(make_loop, score):
    class ZeroDimensional:
        ndim = 0

        def item(self):
            return 0.25

    good = [True, 2, Decimal("0.5"), ZeroDimensional(), {"score": 0}]
    bad = [None, float("nan"), float("-inf"), "1", [1], {"value": 1}, {"score": None}, 10**400, 1j]
    samples = [Sample(prompt="Q", completion="", answer=value) for value in good + bad]
    scores = score(make_loop(lambda answer: answer), *samples)
    assert [s.reward for s in scores] == [1, 2, 0.5, 0.25, 0] + [None] * len(bad)
    assert [s.error is None for s in scores] == [True] * len(good) + [False] * len(bad)
    assert [s.failed for s in scores[len(good) :]] == [False, False, True, True, True, True, False, True, True]
    assert scores[len(good)].error == "Reward `lambda` returned None"


def test_extras_become_metrics(make_loop, score):
    loop = make_loop(lambda: {"score": 0.5, "exact": True, "note": "hi", "bad": float("nan")})
    assert score(loop, "a") == [Score(0.5, {"exact": 1})]


def test_metric_names_are_prefixed_on_a_clash_and_never_change(make_loop, score):
    def a(completion):
        return {"score": 1} | dict.fromkeys(completion.split("|")[0].split(), 10)

    def b(completion):
        return {"score": 2} | dict.fromkeys(completion.split("|")[1].split(), 20)

    loop = make_loop((a, 0.5), (b, -1))
    assert score(loop, "x y b|x") == [Score(-1.5, {"a": 1, "b": 2, "a/x": 10, "b/x": 20, "y": 10, "a/b": 10})]
    assert score(loop, "x y|y")[0].metrics == {"a": 1, "b": 2, "a/x": 10, "y": 10, "b/y": 20}


def test_one_failing_function_fails_the_sample_with_its_own_traceback(make_loop, score):
    def ratio(completion):
        return 1 / len(completion)

    failed, fine = score(make_loop(lambda: 1, ratio), "", "ab")
    assert (failed.reward, failed.failed, fine.reward) == (None, True, 1.5)
    assert failed.error.startswith("Reward `ratio` raised")
    assert "return 1 / len(completion)" in failed.error
    assert "ZeroDivisionError" in failed.error
    assert failed.error.count("File ") == 1


def test_a_value_that_cannot_travel_costs_only_its_sample(make_loop, score):
    locked = Sample(prompt="Q", completion="", row={"lock": threading.Lock()})
    failed, fine = score(make_loop(lambda row: 1), locked, "a")
    assert "can't be sent" in failed.error
    assert fine.reward == 1


def test_trl_functions_get_lists_by_keyword(make_loop, score):
    def full(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        assert (prompts, completions, completion_ids) == (["Q", CHAT], ["A", REPLY], [[1, 2], []])
        assert columns == {"level": [1, None], "answer": [None, 7]}
        log_extra("seen", completions)
        log_metric("mean", 1)
        log_metric("mean", 2)
        return [trainer_state.global_step, trainer_state.max_steps + trainer_state.epoch]

    async def narrow(completions):
        return (0.5, 0.25)

    first = Sample(prompt="Q", completion="A", completion_ids=(1, 2), row={"level": 1, "prompt": "Q"})
    scores = score(
        make_loop(full, narrow), first, Sample(prompt=CHAT, completion="A", answer=7), step=3, total_steps=8, epoch=1.0
    )
    assert scores[0] == Score(3.5, {"mean": 1.5, "full": 3, "narrow": 0.5})
    assert scores[1].reward == 9.25


def test_a_trl_none_or_nan_leaves_only_that_function_out(make_loop, score):
    loop = make_loop(lambda completions: [None, None, float("nan")], (lambda completions: [3, None, 1], 2))
    some, none, nan = score(loop, "a", "b", "c")
    assert some == Score(6, {"lambda_2": 3})
    assert (none.reward, none.failed, nan.reward) == (None, False, 2)
    assert "returned None" in none.error


@pytest.mark.parametrize(
    ("bad", "message"), [("raise", "KeyError"), ("short", "0 scores for 1"), ("spin", "time limit")]
)
def test_a_failed_batch_costs_only_the_bad_sample(make_loop, score, bad, message):
    def batch(completions):
        while "spin" in completions:
            pass
        return [{"a": 1, "b": 2}[c] for c in completions if c != "short"]

    cases = [("a", 0), ("a", 1), ("b", 0), (bad, 1), ("b", None)]
    scores = score(make_loop(batch, timeout=0.3), *(Sample(prompt="Q", completion=c, group=g) for c, g in cases))
    assert [s.reward for s in scores] == [1, 1, 2, None, 2]
    assert scores[3].failed
    assert message in scores[3].error


def test_check_names_what_a_row_lacks(make_loop):
    loop = make_loop("gsm8k", lambda completion, level, optional=1: 1)
    loop.check(rows({"gold": 0, "level": 1}))
    with pytest.raises(ConfigError, match=r"`lambda` requires `level`.*t\.jsonl, line 2.*gold, lvl"):
        loop.check(rows({"gold": 1, "level": 1}, {"gold": 1, "lvl": 1}))
    with pytest.raises(ConfigError, match=r"`gsm8k` requires `answer`.*line 1.*data\.answer_key"):
        loop.check(rows({"level": 1}))


def test_a_trl_column_needs_to_be_in_only_one_row(make_loop, score):
    loop = make_loop(lambda completions, level: [value is None for value in level])
    with pytest.raises(ConfigError, match=r"requires `level`.*t\.jsonl.*lvl"):
        loop.check(rows({"lvl": 1}))
    loop.check(rows({}, {"level": 1}))
    assert score(loop, "a")[0].reward == 1


def test_a_sample_is_scored_while_others_are_still_being_sampled(make_loop, tmp_path):
    def touch(completion):
        (tmp_path / completion).touch()
        return len(completion)

    async def sampled(completion, after):
        while not (tmp_path / after).exists():
            await asyncio.sleep(0.01)
        return Sample(prompt="Q", completion=completion)

    loop = make_loop(touch, lambda completions: [10 * len(completions)] * len(completions))
    scoring = loop.score([sampled("last", after="a"), sampled("a", after=".")])
    assert [s.reward for s in asyncio.run(asyncio.wait_for(scoring, 15))] == [24, 21]


def test_a_failed_awaitable_propagates_and_cancels_the_rest(make_loop, score):
    loop = make_loop(lambda: 1)

    async def fail():
        raise LookupError("sampler")

    async def main():
        waiting = asyncio.Future()
        with pytest.raises(LookupError, match="sampler"):
            await loop.score([Sample(prompt="Q", completion=""), waiting, fail()])
        assert waiting.cancelled()

    asyncio.run(main())
    assert score(loop, "a") == [Score(1)]
    assert score(loop) == []


def test_threads_can_share_a_loop(make_loop, score):
    loop = make_loop(lambda completion: len(completion), workers=2)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: {s.reward for s in score(loop, *["x" * n] * 20)}, [1, 2, 3, 1_000_000])
    assert list(results) == [{1}, {2}, {3}, {1_000_000}]


def test_sync_and_async_styles_can_be_mixed(make_loop, score):
    loop = make_loop(lambda: asyncio.run(asyncio.sleep(0, 1)), lambda: asyncio.sleep(0, 2))
    assert [s.reward for s in score(loop, "a", "b")] == [3, 3]


def test_rewards_see_the_opening_and_the_parts_of_the_text_unless_a_column_has_their_name(make_loop, score):
    opening = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q, and more"}]

    def native(prompt, messages, thinking, reply, truncated, completion_ids):
        assert (prompt, messages[:2], thinking, truncated, completion_ids) == ("Q, and more", opening, "T", True, [4])
        return len(reply)

    def trl(completions, prompts, reply):
        assert prompts == ["Q, and more"]
        return [len(reply[0])]

    def verl(solution_str, reply):
        assert solution_str == "T</think>A"
        return len(reply)

    loop = make_loop(native, trl, verl)
    sample = Sample(prompt="Q", opening=opening, text="Q<think>\n", completion="<think>T</think>A", truncated=True)
    sample = replace(sample, completion_ids=[4])
    assert [score(loop, own)[0].reward for own in (sample, replace(sample, row={"reply": "12345"}))] == [3, 15]


def test_a_function_for_messages_names_the_setting_that_gives_them(make_loop, score):
    def accuracy(completions, prompts):
        return [(turns[0]["content"], asked) == ("A", CHAT) for turns, asked in zip(completions, prompts, strict=True)]

    assert "reward.as_messages=true" in score(make_loop(accuracy), "A")[0].error
    assert score(make_loop(accuracy, as_messages=True), "A") == [Score(1)]


def test_a_bonus_is_no_pass(make_loop, score):
    def tidy(completion):
        return 1

    def accuracy(completion, answer):
        return completion == answer

    def shaped(completion):
        return {"score": 1, "correct": completion == "7"}

    samples = [Sample(prompt="Q", completion=completion, answer="7") for completion in "78"]
    digit = {"name": "regex", "kwargs": {"pattern": r"\d"}}
    for functions in [(digit, "gsm8k", tidy), ((tidy, 2), (accuracy, 0.5)), (digit, shaped)]:
        assert [s.passed for s in score(make_loop(*functions), *samples)] == [True, False]
    assert [s.passed for s in score(make_loop(tidy, accuracy, pass_source="tidy"), *samples)] == [True, True]
    with pytest.raises(ConfigError, match=r"reward\.pass_source=tiny.*tidy"):
        make_loop(tidy, pass_source="tiny")


def test_only_a_name_that_means_a_bonus_keeps_a_function_from_deciding_on_a_pass():
    native = Convention(named=frozenset(), required=frozenset(), bound=frozenset(), takes_any=False, is_async=False)

    def decides(name):
        conventions = {0: replace(native, named=frozenset(["answer"])), 1: native}
        graders = pass_sources(
            RewardConfig(), [name, "tidy", "episode"], [1, 1], [], conventions, {}, Coverage([[], []])
        )
        return graders(Sample(prompt="", completion="")) == [0]

    assert all(map(decides, ["lenient_match", "information_found", "tagger", "accuracy_with_length_penalty"]))
    assert not any(map(decides, ["len_reward", "tag_count", "xmlcount", "strictFormat", "correct_format"]))


def test_a_key_in_kwargs_is_in_no_error(make_loop, score, tmp_path):
    (tmp_path / "r.py").write_text("def f(api_key): raise OSError(f'{api_key} at http://127.0.0.1/?sig=hunter2')")
    (result,) = score(make_loop({"name": f"{tmp_path}/r.py:f", "kwargs": {"api_key": "sk-made-up-4711"}}), "a")
    assert result.error.endswith("OSError: *** at http://127.0.0.1/?***")
    assert "hunter2" not in result.error
