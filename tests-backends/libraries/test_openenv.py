"""OpenEnv servers as environments, against the real library's server on loopback."""

import json
import threading
import time

import pytest
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator
from websockets.sync.client import connect

from episodes import Script, play
from library_runs import first_and_last_rewards, reserved_port, serving, train_on
from projects import samples
from rl_config import ConfigError


class Word(Action):
    word: str


class Move(Action):
    row: int
    column: int

    @field_validator("column")
    @classmethod
    def on_the_board(cls, column):
        if column > 2:
            raise ValueError("off the board")
        return column


class Text(Observation):
    text: str = ""


def game(action=Word, sessions=4, on_step=lambda: None):
    """The app of a game of two moves, and its class, which keeps the books."""

    class Game(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()
        playing, most_playing, seeds = set(), 0, []

        def reset(self, seed=None, episode_id=None, goal="yes"):
            self.goal, self.moves = goal, 0
            Game.playing.add(self)
            Game.most_playing = max(Game.most_playing, len(Game.playing))
            Game.seeds.append(seed)
            return Text(text="Begin.", metadata={"goal": goal})

        def step(self, action, timeout_s=None):
            on_step()
            self.moves += 1
            reward = action.row if isinstance(action, Move) else float(action.word.startswith(self.goal))
            return Text(text="Again.", reward=reward, done=self.moves == 2)

        def close(self):
            Game.playing.discard(self)

    return create_fastapi_app(Game, action, Text, max_concurrent_envs=sessions), Game


def texts(rollout):
    return [message["content"] for message in rollout.opening + rollout.messages]


def test_twenty_steps_on_four_sessions_raise_the_reward_and_leave_none_open(tmp_path):
    app, books = game()
    (tmp_path / "seeds.jsonl").write_text("".join(json.dumps({"seed": seed}) + "\n" for seed in range(5)))
    with serving(app) as (url, _):
        rollout = {"environment": url, "max_concurrent_episodes": 4}
        history = train_on(tmp_path, ["yes", "no"], 20, data={"train": str(tmp_path / "seeds.jsonl")}, rollout=rollout)
        assert (books.most_playing, books.playing) == (4, set())
    assert sorted(books.seeds) == sorted(list(range(5)) * 32)
    assert all(sample["reward"] is not None for sample in samples(tmp_path / "run"))
    first, last = first_and_last_rewards(history)
    assert first < 1 < 1.6 < last


def test_more_episodes_than_sessions_wait_and_equal_rows_get_equal_seeds():
    app, books = game(sessions=2)
    rows = [{"prompt": "q", "goal": "yes"}] * 3 + [{"prompt": "q", "goal": "no"}] * 3
    with serving(app) as (url, _):
        rollouts = play(Script(" yes "), rows, environment=url)
        assert not books.playing
    assert [rollout.reward for rollout in rollouts] == [2] * 3 + [0] * 3
    assert texts(rollouts[0]) == ["q\n\nBegin.", " yes ", "Again.", " yes "]
    assert sorted(map(books.seeds.count, set(books.seeds))) == [3, 3]


def test_an_action_of_several_fields_is_the_last_json_object_and_the_model_hears_of_its_mistakes():
    turns = "none", '{"row": "x", "column": 0}', '{"row": 9} No: {"row": 1, "column": 0}', '{"row": 2, "column": 0}'
    with serving(game(Move)[0]) as (url, _):
        [rollout] = play(Script(*turns), environment=url)
    opening, _, no_json, _, wrong_type, *_ = texts(rollout)
    assert '"required": ["row", "column"]' in opening
    assert no_json == "Error: The reply holds no JSON object."
    assert wrong_type.startswith("Error: row: Input should be a valid integer")
    assert rollout.reward == 3


def test_an_action_that_ends_the_session_fails_the_episode():
    with serving(game(Move)[0]) as (url, _):
        [rollout] = play(Script('{"row": 1, "column": 7}'), environment=url)
    assert "ended the session at this action" in rollout.error
    assert not rollout.outage


def test_a_server_of_tools_lists_them_and_takes_calls():
    class Adder(MCPEnvironment):
        state = State()

        def __init__(self):
            tools = FastMCP("adder")

            @tools.tool
            def add(a: int, b: int) -> int:
                return a + b

            super().__init__(tools)

        def reset(self, seed=None, episode_id=None):
            return Observation()

        def _step_impl(self, action, timeout_s=None):
            raise NotImplementedError

    with serving(create_fastapi_app(Adder, CallToolAction, CallToolObservation)) as (url, _):
        [rollout] = play(Script('{"tool_name": "add", "arguments": {"a": 2, "b": 3}}'), environment=url, max_turns=2)
    opening, _, result, *_ = texts(rollout)
    assert '"name": "add"' in opening
    assert result == "5"


def test_a_server_that_stays_full_is_named_and_the_episode_is_unscored():
    with serving(game(sessions=1)[0]) as (url, _), connect(f"ws{url[4:]}/ws", proxy=None):
        [rollout] = play(Script("yes"), environment=url, tool_timeout_seconds=2)
    assert rollout.outage
    assert all(part in rollout.error for part in ("full for 2 s", url, "rollout.max_concurrent_episodes"))


def test_a_server_that_goes_down_in_a_move_is_named_and_the_episode_is_unscored():
    def go_down():
        threading.Thread(target=stop).start()
        time.sleep(0.5)

    with serving(game(on_step=go_down)[0]) as (url, stop):
        [rollout] = play(Script("yes"), environment=url, tool_timeout_seconds=2)
    assert rollout.outage
    assert all(part in rollout.error for part in ("down for 2 s", url))


def test_an_address_without_a_server_or_with_another_kind_is_refused():
    with reserved_port() as (_, url), pytest.raises(ConfigError, match=f"rollout.environment: .*down for 1 s.*{url}"):
        play(Script("yes"), environment=url, tool_timeout_seconds=1)
    with serving(game()[0]) as (url, _), pytest.raises(ConfigError, match=r"status 404\)\. Is it an OpenEnv server"):
        play(Script("yes"), environment=f"{url}/other")
