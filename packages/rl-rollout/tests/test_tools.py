"""Episodes with `rollout.tools`."""

import asyncio
import json
import sys
import threading

import pytest

from episodes import (
    END,
    HERMES,
    NO_TOOLS,
    OWN,
    QUESTION,
    TOKENS,
    XML,
    Script,
    add,
    call,
    part,
    play,
    results,
    template,
    tokenizer,
    user,
    with_a_pause,
)
from rl_config import ConfigError, RolloutConfig
from rl_rollout import SamplingParams, load_agent


@pytest.mark.parametrize(
    ("text", "written", "shown"),
    [
        (HERMES, call("add", a=40, b=2), "t:42"),
        (NO_TOOLS, call("add", a=40, b=2), "u:<tool_response>42</tool_response>"),
        (
            template("<tool_call>\n<function={{ f.name }}>\n" + XML + "</function>\n</tool_call>"),
            "<tool_call>\n<function=add>\n<parameter=a>\n42\n</parameter>\n</function>\n</tool_call>",
            "t:42",
        ),
        (
            template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
            '{"name": "add", "parameters": {"a": 42}}',
            "t:42",
        ),
        (template("[TOOL_CALLS] [{{ f | tojson }}]"), '[TOOL_CALLS][{"name": "add", "arguments": {"a": 42}}]', "t:42"),
        (template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), '[TOOL_CALLS]add[ARGS]{"a":42}', "t:42"),
    ],
    ids=["hermes", "no tools", "xml", "llama", "mistral", "newer mistral"],
)
def test_a_call_in_the_models_format_is_answered_and_only_sampled_ids_are_trained(text, written, shown):
    thought = f"<think>ab {call('add', a=1)}</think>"
    (rollout,) = play(script := Script(thought + written, "ab 5"), text=text, tools=[user(add)])
    (made,) = rollout.trajectories
    assert (part(made, True), part(made, False)) == (f"{thought}{written}</s>ab 5</s>", f"\n{shown}</s>\na:")
    assert TOKENS.index("ab") not in made.response_ids
    assert made.logprobs == [-1.0 * own for own in made.loss_mask]
    assert made.response_ids[:-5] == script.requests[1].history
    assert made.versions == [(0, 1), (len(made.response_ids) - 5, 2)]
    assert "add" in "".join(TOKENS[token] for token in made.prompt_ids)
    assert (rollout.completion, rollout.reward, made.truncated) == (f"{thought}\nab 5", None, False)
    assert rollout.metrics == {"turns": 2, "tool_calls": 1, "tool_errors": 0}


def test_an_unknown_format_is_refused_unless_the_tokenizer_can_parse_it():
    with pytest.raises(ConfigError, match=r"rollout\.tools: .* none of the known formats"):
        play(Script(), text=OWN, tools=[user(add)])
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    tokens = tokenizer(OWN)
    tokens.response_template = {"start_anchor": "a:", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    script = Script('<do>{"name": "add", "arguments": {"a": 3}}</do>', "<do>{</do>", "done")
    (rollout,) = play(script, text=tokens, tools=[user(add)])
    assert (results(rollout)[0], rollout.metrics["tool_errors"], rollout.completion) == ("3", 1, "done")


def test_bad_calls_go_back_to_the_model_and_are_counted():
    def hang():
        threading.Event().wait()

    async def doze():
        await asyncio.sleep(1000)

    async def leave():
        sys.exit(3)

    turns = [call("nope"), "<tool_call>{oops</tool_call>", call("add", c=1), call("add", a=[]), call("leave")]
    script = Script(*turns, call("hang"), call("doze"), call("add", a=1) + call("add", a="2"), "done")
    tools = [user(tool) for tool in (add, hang, doze, leave)]
    (rollout,) = play(script, tools=tools, tool_timeout_seconds=0.5, max_turns=9)
    wanted = ["no tool 'nope'", "can't be read", "argument 'c'", "TypeError", "SystemExit", "0.5 s", "0.5 s", "1", "2"]
    assert [want in result for want, result in zip(wanted, results(rollout), strict=True)] == [True] * 9
    assert (rollout.metrics["tool_calls"], rollout.metrics["tool_errors"], rollout.completion) == (9, 7, "done")


def test_arguments_nested_hundreds_deep_are_a_broken_call():
    deep = '<tool_call>{"name": "add", "arguments": {"a": ' + "[" * 600 + "]" * 600 + "}}</tool_call>"
    (rollout,) = play(Script(deep, "done"), tools=[user(add)])
    assert "can't be read" in results(rollout)[0]
    assert (rollout.metrics["tool_errors"], rollout.completion) == (1, "done")


def test_a_tool_may_return_records_that_have_a_type():
    def search():
        return [{"type": "flight", "price": 3}]

    def blocks():
        return [{"type": "text", "text": "one"}]

    (rollout,) = play(Script(call("search") + call("blocks"), "done"), tools=[user(search), user(blocks)])
    assert results(rollout) == [str(search()), "one"]


def test_half_of_a_surrogate_pair_from_the_model_does_not_end_the_run():
    def echo(text: str):
        return text

    (rollout,) = play(Script(call("echo", text="x\ud83d"), "done"), tools=[user(echo)])
    assert part(*rollout.trajectories, False) == "\nt:x?</s>\na:"


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_all_waiting_tools_overlap(kind):
    barriers = {}

    def sync():
        return barriers.setdefault("threads", threading.Barrier(200)).wait(30)

    async def coroutine():
        return await barriers.setdefault("tasks", asyncio.Barrier(200)).wait()

    tool = sync if kind == "sync" else coroutine
    rollouts = play(Script(call(tool.__name__), "done"), [{}] * 200, tools=[user(tool)])
    assert {results(rollout)[0] for rollout in rollouts} == {str(place) for place in range(200)}


def test_a_pause_does_not_count_against_a_tool(tmp_path):
    started = tmp_path / "started"

    async def slow():
        started.touch()
        for _ in range(5):
            await asyncio.sleep(0.01)
        return "in time"

    settings = {"tools": [user(slow)], "tool_timeout_seconds": 0.5, "drive": with_a_pause(started.exists, 0.7)}
    assert results(play(Script(call("slow"), "done"), **settings)[0]) == ["in time"]


@pytest.mark.parametrize(
    ("limit", "turns", "tokens"),
    [
        ({"max_turns": 2}, 2, 63 + 8 + 63),
        ({"params": SamplingParams(max_new_tokens=80)}, 2, 80),
        ({"params": SamplingParams(max_new_tokens=71)}, 1, 63),
        ({"context": 92}, 2, 80),
    ],
)
def test_an_episode_past_a_limit_is_truncated(limit, turns, tokens):
    (rollout,) = play(Script(call("add", a=1) + " "), tools=[user(add)], **limit)
    (made,) = rollout.trajectories
    assert (made.truncated, rollout.metrics["turns"], len(made.response_ids)) == (True, turns, tokens)
    assert rollout.metrics["tool_calls"] == 1


def test_a_file_offers_its_public_functions_and_bad_tools_are_refused(tmp_path):
    (file := tmp_path / "kit.py").write_text(
        "from os.path import join\ndef _hidden(): ...\ndef one(x: int, y: str = ''):\n"
        '    """Does one.\n\n    Args:\n        x: The first.\n    """\n'
    )

    def load(*tools):
        return load_agent(RolloutConfig(tools=list(tools)), tokenizer(NO_TOOLS), frozenset([END]), None)

    (line,) = [line for line in load(str(file)).render(QUESTION, {}).splitlines() if line.startswith("{")]
    properties = {"x": {"type": "integer", "description": "The first."}, "y": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": ["x"]}
    assert json.loads(line) == {"name": "one", "description": "Does one.", "parameters": parameters}
    assert load(str(file)).fingerprint == load(f"{file}:one").fingerprint != load(user(add)).fingerprint
    with pytest.raises(ConfigError, match="two tools have the name `one`"):
        load(str(file), f"{file}:one")
    with pytest.raises(ConfigError, match=r"rollout\.tools\.0: `call` .* type hint"):
        load(user(call))


VERL_CLASS = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
import pathlib
LIVE = {}
class Check(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        LIVE[instance_id] = kwargs["create_kwargs"]["truth"]
        return instance_id, response
    async def execute(self, instance_id, parameters, **kwargs):
        right = parameters["guess"] == LIVE[instance_id]
        return ToolResponse(text=f"{self.config['word']} {right}"), float(right), {}
    async def release(self, instance_id, **kwargs):
        del LIVE[instance_id]
        pathlib.Path(__file__).with_suffix(".live").write_text(str(len(LIVE)))
"""
VERL_CONFIG = """
tools:
  - class_name: checks_for_verl.Check
    config: {type: native, word: is}
    tool_schema:
      type: function
      function: {name: check, description: Checks., parameters: {type: object, properties: {guess: {type: integer}}}}
"""
VERL_FUNCTIONS = """
from verl.tools.function_tool import function_tool
def helper(x): ...
@function_tool("renamed")
async def look(city: str):
    return {"city": city}, 0.5
"""


def test_verls_tools_work_unchanged(tmp_path):
    for name, text in {"checks_for_verl.py": VERL_CLASS, "t.yaml": VERL_CONFIG, "f.py": VERL_FUNCTIONS}.items():
        (tmp_path / name).write_text(text)
    tools = [str(tmp_path / "t.yaml"), str(tmp_path / "f.py")]
    extra = {"tools_kwargs": {"check": {"create_kwargs": {"truth": 4}}}}
    rows = [{"extra_info": extra}, {"extra_info": extra | {"tool_selection": ["check"]}}]
    both, one = play(Script(call("check", guess=4), call("renamed", city="Rome"), "done"), rows, tools=tools)
    assert (results(both), both.tool_rewards, both.reward) == (["is True", '{"city": "Rome"}'], [1.0, 0.5], None)
    assert "no tool 'renamed'" in results(one)[1]
    assert len(both.trajectories[0].prompt_ids) - len(one.trajectories[0].prompt_ids) == len("renamed;")
    assert (tmp_path / "checks_for_verl.live").read_text() == "0"
    assert "checks_for_verl" not in sys.modules
