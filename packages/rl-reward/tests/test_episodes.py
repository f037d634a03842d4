import threading
from dataclasses import replace

from rl_config import RewardConfig
from rl_config.support.code import load_object
from rl_reward import RewardLoop, Sample, Score, loop

CHAT = [{"role": "user", "content": "Q"}]
TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "add"}}]},
    {"role": "tool", "name": "add", "content": "#### 18"},
    {"role": "assistant", "content": "No idea."},
]
PLAIN = Sample(prompt="Q", completion="A")


def test_without_a_source_a_sample_has_its_own_reward_and_no_worker_starts(monkeypatch, score):
    monkeypatch.delattr(loop, "Pool")
    own, nan = replace(PLAIN, reward=0.5, metrics={"turns": 2}), replace(PLAIN, reward=float("nan"))
    with RewardLoop(RewardConfig(), required=False) as rewards:
        scores = score(rewards, own, PLAIN, replace(own, error="It crashed"), nan)
    assert scores[:3] == [Score(0.5, {"turns": 2}), Score(0), Score(None, {"turns": 2}, "It crashed", failed=True)]
    assert scores[3].reward is None


def test_tool_turns_own_rewards_and_failed_episodes(make_loop, score):
    def turns(messages):
        return messages == CHAT + TURNS

    def batch(completions):
        return [10 * (completions == [TURNS])] * len(completions)

    episode = Sample(prompt=CHAT, completion="No idea.", messages=TURNS, answer=18, reward=0.5, metrics={"calls": 1})
    rewards, broken = make_loop("gsm8k", turns, batch), replace(episode, error="It crashed", metrics={}, reward=None)
    assert score(rewards, broken, episode) == [
        Score(None, {}, "It crashed", failed=True),
        Score(11.5, {"gsm8k": 0, "turns": 1, "batch": 10, "episode": 0.5, "calls": 1}),
    ]
    assert score(rewards, broken) == [Score(None, {}, "It crashed", failed=True)]


def test_environments_travel_without_what_cannot_and_harm_no_other_function(make_loop, score, tmp_path, monkeypatch):
    class Sealed:
        def __reduce__(self):
            return int, ("fails in the worker",)

    def ignoring(completions, **kwargs):
        return ["environments" in kwargs] * len(completions)

    rewards = make_loop(lambda environments: [e.won() for e in environments], ignoring, lambda **kwargs: 0)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "game_of_test.py").write_text("class Game:\n    def won(self): return self.points")
    kind = load_object(f"{tmp_path}/game_of_test.py:Game", "The environment")
    free, locked = kind(), kind()
    free.points, locked.points, locked.lock = 2, 3, threading.Lock()
    scores = score(rewards, *(replace(PLAIN, environment=e) for e in (free, locked, Sealed(), threading.Lock())))
    assert [s.reward for s in scores] == [3, 4, None, None]
    assert [s.metrics["ignoring"] for s in scores] == [1] * 4
    assert score(rewards, PLAIN)[0].metrics["ignoring"] == 0


def test_an_episode_without_a_reward_has_failed_only_if_it_was_cut_off(score):
    cut = replace(PLAIN, truncated=True)
    with RewardLoop(RewardConfig(), required=False, episodes=True) as rewards:
        scores = score(rewards, cut, replace(cut, reward=-1), PLAIN, replace(PLAIN, error="Down", outage=True))
    assert [(s.reward, s.failed) for s in scores] == [(None, True), (-1, False), (None, False), (None, False)]
    assert "cut off" in scores[0].error


def test_trl_gets_the_list_that_a_tool_returned_and_verl_the_whole_response(make_loop, score):
    rewards = make_loop(lambda completions: [sum(completions[0][1]["content"])], lambda solution_str: len(solution_str))
    episode = Sample(prompt=CHAT, completion="", messages=TURNS, tool_results=[[10, 20]], transcript="1234")
    assert score(rewards, episode)[0].reward == 34
