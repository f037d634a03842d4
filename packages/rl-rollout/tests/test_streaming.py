"""Replies that an agent gets while they are sampled."""

import asyncio
import json
import random

import httpx
import pytest

from episodes import CHATML, HERMES, QUESTION, Says, byte_tokenizer, call, eventually, play, template, user
from rl_rollout import Request, SamplingParams
from rl_rollout.agents.chat import ChatLoop
from rl_rollout.agents.chat_request import ChatRequest
from rl_rollout.agents.streaming import ReplyStream
from rl_rollout.template import ChatTemplate

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
LLAMA = template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
PIECES = ["ab", " ", "\n", "é€", "<", "<tool", "{", "ST", "STOP", "[TOOL"]


@pytest.mark.parametrize(
    ("text", "written_call"),
    [(HERMES, call("add", a=1)), (LLAMA, '{"name": "add", "parameters": {}}')],
    ids=["hermes", "llama"],
)
@pytest.mark.parametrize("markers", ["plain", "special"])
def test_the_deltas_add_up_to_the_message_that_a_plain_request_gets(text, written_call, markers, monkeypatch):
    monkeypatch.setattr("rl_rollout.agents.streaming._CPU_SHARE", float("inf"))
    added = {"special": ["<s>", "</s>"], "plain": []}
    added[markers] += ["<think>", "</think>"]
    tokens = byte_tokenizer(text, eos="</s>", **added)
    chat, draws, early = ChatLoop(ChatTemplate(tokens), "rollout.agent"), random.Random(0), 0

    def words():
        return "".join(draws.choices(PIECES, k=draws.randrange(6)))

    async def streamed(asked, request, ids):
        def settled(so_far):
            turn = chat.read_unfinished(request, so_far, bool(asked.schemas), None)
            return asked.served_so_far(turn, chat.reader.has_special_markers)

        stream = ReplyStream(settled, (deltas := []).append)
        following = asyncio.create_task(stream.follow())
        for place, token in enumerate(ids[:-1]):
            stream.on_ids(place, [token])
            for _ in range(3):
                await asyncio.sleep(0)
        following.cancel()
        return stream, deltas

    for _ in range(60):
        thought = draws.choice(["", f"<think>{words()}</think>"])
        reply = draws.choice([words(), written_call, words() * (text == HERMES) + written_call])
        body = {"messages": QUESTION, "tools": TOOLS, "stop": "STOP", "separate_reasoning": draws.random() < 0.5}
        asked = ChatRequest.of(body, chat.template, {})
        request = Request(tokens.encode("a:"), chat.with_stops(SamplingParams(stop=asked.stop)))
        generation = asyncio.run(Says(tokens, f"{thought}{reply}</s>").generate(request))
        whole = asked.served(chat.read(request, generation, TOOLS, 0), chat.reader.has_special_markers)
        stream, deltas = asyncio.run(streamed(asked, request, generation.ids))
        early += len(deltas)
        deltas.append(stream.rest(whole))
        for field in ("content", "reasoning_content"):
            joined = "".join(delta.get(field, "") for delta in deltas)
            assert (joined.lstrip() if "tool_calls" in whole else joined) == whole.get(field, ""), thought + reply
    assert early > 60


@pytest.mark.parametrize("reads_on", [True, False])
def test_an_agent_gets_text_before_the_turn_ends_and_the_turn_counts_if_it_stops_reading(tmp_path, reads_on):
    tokens, got_text = byte_tokenizer("{{ reasoning_effort }}" + CHATML), tmp_path / "got text"

    class Slow(Says):
        async def generate(self, request):
            generation = await super().generate(request)
            request.on_ids(0, generation.ids[:3])
            await asyncio.to_thread(eventually, got_text.exists)
            await asyncio.sleep(0.2)
            return generation

    def agent(row, url):
        body = {"messages": QUESTION, "stream": True, "reasoning_effort": "low", "store": True, "service_tier": "auto"}
        with httpx.stream("POST", f"{url}/chat/completions", json=body, verify=False) as response:
            events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            assert next(events)["choices"][0]["delta"] == {"role": "assistant", "content": "one"}
            got_text.touch()
            if reads_on:
                assert [event["choices"][0]["delta"] for event in events] == [{"content": " two"}, {}]
        return 1

    (rollout,) = play(policy := Slow(tokens, "one two<|im_end|>"), text=tokens, agent=user(agent))
    assert (rollout.error, rollout.reward, rollout.completion) == (None, 1, "one two")
    assert tokens.decode(policy.requests[0].prompt_ids).startswith("low")
