"""Episodes that a user's agent runs against the chat server."""

import asyncio
import json
import threading

import httpx
import openai
import pytest

from episodes import (
    CHATML,
    HERMES,
    NO_TOOLS,
    QUESTION,
    Script,
    add,
    byte_tokenizer,
    call,
    client,
    part,
    play,
    results,
    say,
    user,
    with_a_pause,
)
from rl_rollout import SamplingParams

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


async def with_tools(row, url):
    """It blocks its event loop with the synchronous client."""
    messages = list(QUESTION)
    with client(url, openai.OpenAI) as api:
        request = {"model": api.models.list().data[0].id, "tools": TOOLS}
        while True:
            if row.get("stream"):
                with api.chat.completions.stream(messages=messages, **request) as stream:
                    reply = stream.until_done().current_completion_snapshot.choices[0].message
            else:
                reply = api.chat.completions.create(messages=messages, **request).choices[0].message
            messages.append(reply.model_dump())
            if not reply.tool_calls:
                return float(reply.content == "done")
            for asked in reply.tool_calls:
                result = add(**json.loads(asked.function.arguments))
                messages.append({"role": "tool", "tool_call_id": asked.id, "content": str(result)})


@pytest.mark.parametrize("text", [HERMES, NO_TOOLS], ids=["hermes", "no tools"])
def test_an_agent_gives_the_trajectory_that_tools_give(text):
    script = Script("ab " + call("add", a=40, b=2), "done")
    (wanted,) = play(script, text=text, tools=[user(add)])
    for rollout in play(script, [{}, {"stream": True}], text=text, agent=user(with_tools)):
        (made,) = rollout.trajectories
        assert made.response_ids == wanted.trajectories[0].response_ids
        assert made.loss_mask == wanted.trajectories[0].loss_mask
        assert (rollout.reward, rollout.completion, rollout.metrics) == (1, "ab\ndone", wanted.metrics)
        assert results(rollout) == ["42"]
    assert not script.episodes


def test_calls_that_extend_no_other_begin_a_trajectory_of_the_same_episode():
    async def agent(row, url):
        row["list"].append(1)
        async with client(url) as api:

            async def ask(*texts, **more):
                roles = ["user", "assistant", "user"]
                messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
                return (await api.chat.completions.create(model="m", messages=messages, **more)).choices[0]

            cut, _ = await asyncio.gather(ask("q", max_tokens=2), ask([{"type": "text", "text": "other"}]))
            assert (cut.message.content, cut.finish_reason) == ("fi", "length")
            await ask("q", "edited", "go on")
            await ask("q", "fi", "go on")

    (rollout,) = play(Script("first", "second"), [row := {"list": []}], agent=user(agent))
    parts = sorted((part(made, True), part(made, False)) for made in rollout.trajectories)
    assert parts == [("first</s>", ""), ("first</s>", ""), ("fisecond</s>", "</s>\nu:go on</s>\na:")]
    assert {(made.group_id, made.episode_id) for made in rollout.trajectories} == {(7, 0)}
    assert (rollout.reward, row) == (None, {"list": []})


def test_what_the_endpoint_cannot_honour_is_refused_by_name(tmp_path):
    picture = [{"role": "user", "content": [{"type": "image_url"}]}]
    bad = [{"n": 2}, {"stop": [5]}, {"tool_choice": "required"}, {"max_tokens": 0}, {"messages": []}, {"tools": [{}]}]

    def agent(row, url):
        answers = []
        with httpx.Client(verify=False) as http:
            for extra in [*bad, {"messages": picture}, {"messages": [5]}, {"n": 1, "logprobs": False}]:
                answers.append(http.post(f"{url}/chat/completions", json={"messages": QUESTION} | extra))
            answers.append(http.get(url.replace(url.split("/")[3], "guess") + "/models"))
        (tmp_path / "seen").write_text(json.dumps([url, [(one.status_code, one.text) for one in answers]]))

    play(Script("done"), agent=user(agent))
    url, answers = json.loads((tmp_path / "seen").read_text())
    assert [status for status, _ in answers] == [400] * 8 + [200, 404]
    assert all(f"`{next(iter(extra))}`" in text for extra, (_, text) in zip(bad, answers, strict=False))
    assert url.startswith("http://127.0.0.1:")


def test_an_agent_that_fails_costs_only_its_episode(tmp_path):
    stopped = tmp_path / "stopped"

    async def agent(row, url):
        if row["does"] == "crash":
            raise KeyError("oops")
        if row["does"] == "hang":
            try:
                await asyncio.sleep(1000)
            finally:
                stopped.touch()
        if row["does"] != "nothing":
            httpx.post(f"{url}/chat/completions", json={"messages": QUESTION}, verify=False)
        return float("nan") if row["does"] == "nan" else 1

    rows = [{"does": does} for does in ("crash", "hang", "nothing", "nan", "well")]
    *failed, well = play(Script("done"), rows, agent=user(agent), tool_timeout_seconds=1)
    wanted = ["test_agents.py, line", "tool_timeout_seconds", "never called", "not a finite number"]
    assert [want in rollout.error for want, rollout in zip(wanted, failed, strict=True)] == [True] * 4
    assert [rollout.outage for rollout in failed] == [False, False, True, True]
    assert (well.reward, [rollout.reward for rollout in failed], stopped.exists()) == (1, [None] * 4, True)


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"params": SamplingParams(max_new_tokens=135)}])
def test_an_agent_past_a_limit_is_truncated_and_gives_its_reward(limit):
    (rollout,) = play(Script(call("add", a=1)), agent=user(with_tools), **limit)
    assert (rollout.reward, rollout.metrics["turns"], rollout.trajectories[0].truncated) == (0, 2, True)


def test_an_agent_that_never_stops_has_failed_and_keeps_its_turns():
    def agent(row, url):
        while True:
            httpx.post(f"{url}/chat/completions", json={"messages": QUESTION}, verify=False).raise_for_status()

    (rollout,) = play(Script("more"), agent=user(agent), max_turns=2)
    assert ("400" in rollout.error, rollout.outage, rollout.reward, rollout.metrics["turns"]) == (True, False, None, 2)
    assert [(made.truncated, part(made, True)) for made in rollout.trajectories] == [(True, "more</s>")] * 2


def test_a_pause_counts_neither_against_an_agent_nor_its_client(monkeypatch):
    monkeypatch.setattr("rl_rollout.agents.server._HEARTBEAT_SECONDS", 0.05)
    started = threading.Event()

    class Slow(Script):
        async def generate(self, request):
            started.set()
            await asyncio.sleep(0.2)
            return await super().generate(request)

    async def agent(row, url):
        async with client(url, timeout=0.8) as api:
            response = await api.chat.completions.create(model="m", messages=QUESTION)
        return response.choices[0].message.content == "done"

    (rollout,) = play(Slow("done"), agent=user(agent), tool_timeout_seconds=0.8, drive=with_a_pause(started.is_set, 1))
    assert (rollout.error, rollout.reward) == (None, 1)


@pytest.fixture
def asking(tmp_path):
    def make(*bodies):
        """An agent that sends these requests, and a function that gives the replies' messages."""

        def agent(row, url):
            replies = []
            for given in bodies:
                body = given(replies[-1]) if callable(given) else given
                response = httpx.post(f"{url}/chat/completions", json={"messages": QUESTION} | body, verify=False)
                replies.append(response.raise_for_status().json()["choices"][0]["message"])
            (tmp_path / "replies").write_text(json.dumps(replies))

        return user(agent), lambda: json.loads((tmp_path / "replies").read_text())

    return make


def test_an_agent_gets_the_template_arguments_of_the_run_its_row_and_its_request(asking):
    tokens = byte_tokenizer("{{ a }}{{ b }}{{ c }}" + CHATML)
    agent, _ = asking({"chat_template_kwargs": {"c": 3}})
    row, data = {"chat_template_kwargs": {"b": 2, "c": 2}}, {"chat_template_kwargs": dict.fromkeys("abc", 1)}
    rollout, policy = say(tokens, "7<|im_end|>", row=row, data=data, agent=agent)
    assert tokens.decode(policy.requests[0].prompt_ids).startswith("123<|im_start|>")
    assert rollout.opening == QUESTION


def test_an_agent_may_prefill_and_stop_and_then_go_on(asking):
    tokens, start = byte_tokenizer(), {"role": "assistant", "content": "Act: "}

    def second(reply):
        said = {"role": "assistant", "content": "Act: " + reply["content"]}
        return {"messages": [*QUESTION, said, {"role": "user", "content": "a<|im_end|>"}]}

    agent, replies = asking({"messages": [*QUESTION, start], "continue_final_message": True, "stop": "\nSee"}, second)
    rollout, policy = say(tokens, "look\nSee: made up<|im_end|>", "done<|im_end|>", agent=agent)
    assert tokens.decode(policy.requests[0].prompt_ids).endswith("assistant\nAct: ")
    assert [reply["content"] for reply in replies()] == ["look", "done"]
    assert policy.history.startswith("look\nSee<|im_end|>\n<|im_start|>user\na<|im_end|><|im_end|>")
    assert list(policy.requests[1].history).count(tokens.eos_token_id) == 2
    assert (len(rollout.trajectories), rollout.opening) == (1, QUESTION)


@pytest.mark.parametrize(
    ("kind", "body", "wanted"),
    [
        ("plain", {}, {"content": "<think>1</think>7"}),
        ("plain", {"separate_reasoning": True}, {"content": "7", "reasoning_content": "1"}),
        ("special", {}, {"content": "7", "reasoning_content": "1"}),
    ],
)
def test_an_agent_gets_the_thinking_apart_if_it_asks_or_the_markers_are_no_text(asking, kind, body, wanted):
    tokens = byte_tokenizer(**{kind: ["<think>", "</think>"]})
    agent, replies = asking(body, lambda reply: {"messages": [*QUESTION, reply, *QUESTION]})
    rollout, _ = say(tokens, "<think>1</think>7<|im_end|>", "8<|im_end|>", agent=agent)
    assert replies()[0] == {"role": "assistant", **wanted}
    assert (rollout.thinking, rollout.reply, len(rollout.trajectories)) == ("1", "7\n8", 1)
