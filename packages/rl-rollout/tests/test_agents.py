import asyncio
import contextlib
import json
import string
import sys
import threading
import time
import types

import httpx
import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tiny
from rl_config import ConfigError, ModelConfig, RolloutConfig
from rl_controller.models import load_model
from rl_rollout import Generation, LocalSampler, SamplingParams, Task, load_agent

END, TOKENS = 2, ["<pad>", "<s>", "</s>", "[TOOL_CALLS]", *string.printable[:97], "ab"]
PADDED = len(TOKENS) + 20


def template(call="", schemas="{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"):
    """It drops the thoughts of earlier turns, and adds a line end after each turn."""
    return (
        "<s>" + schemas + "{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1].upper() }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )


HERMES, NO_TOOLS = template("<tool_call>\n{{ f | tojson }}\n</tool_call>"), template(schemas="")
XML = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
OWN = template("<do>{{ f | tojson }}</do>")
QUESTION = [{"role": "user", "content": "q"}]


def tokenizer(chat_template=HERMES):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, merges=[("a", "b")]))
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["[TOOL_CALLS]"]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """A policy that says what it is told to, turn by turn. It spells `ab` with two ids, as no tokenizer would."""

    def __init__(self, *turns):
        self.turns, self.requests, self.episodes = turns, [], 0

    @contextlib.contextmanager
    def episode(self, prompt_ids):
        self.episodes += 1
        yield
        self.episodes -= 1

    async def generate(self, request):
        assert self.episodes
        self.requests.append(request)
        text = self.turns[min(list(request.history).count(END) // 2, len(self.turns) - 1)]
        ids = [TOKENS.index(c) if c != "\0" else 3 for c in text.replace("[TOOL_CALLS]", "\0")]
        ids = [*ids, END][: request.params.max_new_tokens]
        return Generation(ids, [-1.0] * len(ids), "stop" if ids[-1] == END else "length", [(0, len(self.requests))])


@pytest.fixture(autouse=True)
def user(monkeypatch):
    """Makes objects loadable, and returns the setting that names them."""
    monkeypatch.setitem(sys.modules, "users", module := types.ModuleType("users"))
    return lambda thing: (setattr(module, thing.__name__, thing), f"users:{thing.__name__}")[1]


def play(sampler, rows=({},), text=HERMES, prompt=QUESTION, params=None, context=None, drive=asyncio.run, **settings):
    tokens = tokenizer(text) if isinstance(text, str) else text
    agent = load_agent(RolloutConfig(**settings), tokens, frozenset([END]), context)

    def task(number, row):
        ids = tokens.encode(agent.render(prompt, row)) if prompt else []
        return Task(prompt, ids, row, params or SamplingParams(max_new_tokens=2000), number, 7, number)

    async def run():
        try:
            return await asyncio.gather(*(agent.run(sampler, task(*item)) for item in enumerate(rows)))
        finally:
            await agent.aclose()

    return drive(run())


def part(trajectory, trained):
    pairs = zip(trajectory.response_ids, trajectory.loss_mask, strict=True)
    return "".join(TOKENS[token] for token, own in pairs if own == trained)


def results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


def add(a: int, b: int = 0):
    """Adds."""
    return a + b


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
def test_a_call_in_the_models_format_is_answered_and_only_sampled_ids_are_trained(user, text, written, shown):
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


def test_an_unknown_format_is_refused_unless_the_tokenizer_can_parse_it(user):
    with pytest.raises(ConfigError, match=r"rollout\.tools: .* none of the known formats"):
        play(Script(), text=OWN, tools=[user(add)])
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    tokens = tokenizer(OWN)
    tokens.response_template = {"start_anchor": "a:", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    script = Script('<do>{"name": "add", "arguments": {"a": 3}}</do>', "<do>{</do>", "done")
    (rollout,) = play(script, text=tokens, tools=[user(add)])
    assert (results(rollout)[0], rollout.metrics["tool_errors"], rollout.completion) == ("3", 1, "done")


def test_bad_calls_go_back_to_the_model_and_are_counted(user):
    release = threading.Event()

    def hang():
        release.wait()

    async def doze():
        await asyncio.sleep(1000)

    async def leave():
        sys.exit(3)

    turns = [call("nope"), "<tool_call>{oops</tool_call>", call("add", c=1), call("add", a=[]), call("leave")]
    script = Script(*turns, call("hang"), call("doze"), call("add", a=1) + call("add", a="2"), "done")
    tools = [user(tool) for tool in (add, hang, doze, leave)]
    (rollout,) = play(script, tools=tools, tool_timeout_seconds=0.5, max_turns=9)
    release.set()
    wanted = ["no tool 'nope'", "can't be read", "argument 'c'", "TypeError", "SystemExit", "0.5 s", "0.5 s", "1", "2"]
    assert [want in result for want, result in zip(wanted, results(rollout), strict=True)] == [True] * 9
    assert (rollout.metrics["tool_calls"], rollout.metrics["tool_errors"], rollout.completion) == (9, 7, "done")


def test_arguments_nested_hundreds_deep_are_a_broken_call(user):
    deep = '<tool_call>{"name": "add", "arguments": {"a": ' + "[" * 600 + "]" * 600 + "}}</tool_call>"
    (rollout,) = play(Script(deep, "done"), tools=[user(add)])
    assert "can't be read" in results(rollout)[0]
    assert (rollout.metrics["tool_errors"], rollout.completion) == (1, "done")


def test_a_tool_may_return_records_that_have_a_type(user):
    def search():
        return [{"type": "flight", "price": 3}]

    def blocks():
        return [{"type": "text", "text": "one"}]

    (rollout,) = play(Script(call("search") + call("blocks"), "done"), tools=[user(search), user(blocks)])
    assert results(rollout) == [str(search()), "one"]


def test_half_of_a_surrogate_pair_from_the_model_does_not_end_the_run(user):
    def echo(text: str):
        return text

    (rollout,) = play(Script(call("echo", text="x\ud83d"), "done"), tools=[user(echo)])
    assert part(*rollout.trajectories, False) == "\nt:x?</s>\na:"


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_all_waiting_tools_overlap(user, kind):
    threads, tasks = threading.Barrier(200), asyncio.Barrier(200)

    def sync():
        return threads.wait(30)

    async def coroutine():
        return await tasks.wait()

    tool = sync if kind == "sync" else coroutine
    rollouts = play(Script(call(tool.__name__), "done"), [{}] * 200, tools=[user(tool)])
    assert {results(rollout)[0] for rollout in rollouts} == {str(place) for place in range(200)}


def with_a_pause(started, seconds):
    """Stops the event loop once `started` is set, as training does, and has another thread go on with it."""

    def drive(work):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(work)
            loop.run_until_complete(asyncio.to_thread(started.wait))
            time.sleep(seconds)
            (thread := threading.Thread(target=loop.run_until_complete, args=(task,))).start()
            thread.join()
            return task.result()

    return drive


def test_a_pause_does_not_count_against_a_tool(user):
    started = threading.Event()

    async def slow():
        started.set()
        for _ in range(5):
            await asyncio.sleep(0.01)
        return "in time"

    settings = {"tools": [user(slow)], "tool_timeout_seconds": 0.5, "drive": with_a_pause(started, 0.7)}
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
def test_an_episode_past_a_limit_is_truncated(user, limit, turns, tokens):
    (rollout,) = play(Script(call("add", a=1) + " "), tools=[user(add)], **limit)
    (made,) = rollout.trajectories
    assert (made.truncated, rollout.metrics["turns"], len(made.response_ids)) == (True, turns, tokens)
    assert rollout.metrics["tool_calls"] == 1


def test_a_file_offers_its_public_functions_and_bad_tools_are_refused(tmp_path, user):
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


def test_verls_tools_work_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in {"checks_for_verl.py": VERL_CLASS, "t.yaml": VERL_CONFIG, "f.py": VERL_FUNCTIONS}.items():
        (tmp_path / name).write_text(text)
    tools = [str(tmp_path / "t.yaml"), str(tmp_path / "f.py")]
    extra = {"tools_kwargs": {"check": {"create_kwargs": {"truth": 4}}}}
    rows = [{"extra_info": extra}, {"extra_info": extra | {"tool_selection": ["check"]}}]
    both, one = play(Script(call("check", guess=4), call("renamed", city="Rome"), "done"), rows, tools=tools)
    assert (results(both), both.tool_rewards, both.reward) == (["is True", '{"city": "Rome"}'], [1.0, 0.5], None)
    assert "no tool 'renamed'" in results(one)[1]
    assert len(both.trajectories[0].prompt_ids) - len(one.trajectories[0].prompt_ids) == len("renamed;")
    assert not sys.modules["checks_for_verl"].LIVE


class Counter:
    def reset(self, **row):
        self.count, self.thread = row["start"] + 0, threading.get_ident()
        return f" from {self.count}"

    def step(self, by: int) -> str:
        assert self.thread == threading.get_ident()
        self.count += by
        return str(self.count)

    async def get_reward(self):
        return self.count


def test_trls_environments_work_unchanged_and_a_failed_one_costs_its_episode(user):
    script, rows = Script(call("step", by=2), "done"), [{"start": 1}, {"start": 5}, {"start": None}]
    first, second, failed = play(script, rows, environment=user(Counter))
    assert (first.reward, results(second), second.environment.count) == (3, ["7"], 7)
    assert tokenizer().decode(first.trajectories[0].prompt_ids) == "<s>step;u:q from 1</s>\na:"
    assert (failed.trajectories, "test_agents.py, line" in failed.error) == ([], True)
    sys.modules["users"].BY_NAME = {"count": lambda: Counter()}
    (alone,) = play(script, [{"start": 1, "environment": "count"}], prompt=[], environment="users:BY_NAME")
    assert tokenizer().decode(alone.trajectories[0].prompt_ids) == "<s>step;u: from 1</s>\na:"


class ThreeSteps:
    def reset(self, size):
        self.size, self.steps = size, 0

    def step(self, text):
        self.steps += 1
        return "x" * self.size, 0.25, self.steps == 3


def client(url, kind=openai.AsyncOpenAI, **options):
    # Without `verify`, each client spends its time on loading certificates.
    http = (openai.DefaultAsyncHttpxClient if kind is openai.AsyncOpenAI else openai.DefaultHttpxClient)(verify=False)
    return kind(base_url=url, api_key="any", http_client=http, max_retries=0, **options)


async def three_turns(row, url):
    messages = list(QUESTION)
    async with client(url) as api:
        for _ in range(3):
            response = await api.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=9)
            messages += [response.choices[0].message, {"role": "user", "content": "x" * row["size"]}]
    return {"score": 0.75, "size": row["size"]}


@pytest.fixture(scope="module")
def padded_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), vocab_size=PADDED)


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_logprobs_equal_transformers_and_no_token_is_read_twice(user, padded_model, kind):
    local, counts = LocalSampler(load_model(ModelConfig(path=padded_model, dtype="float32"), tiny.device())), []
    local.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    params = SamplingParams(max_new_tokens=200, temperature=0.8, stop_ids=tuple(range(10, 30)))
    code = {kind: user(ThreeSteps if kind == "environment" else three_turns)}
    with local.episode([]):
        rollouts = play(local, [{"size": size} for size in range(1, 7)], params=params, **code)
    assert [(len(rollout.trajectories), rollout.reward) for rollout in rollouts] == [(1, 0.75)] * 6
    made, model = [rollout.trajectories[0] for rollout in rollouts], tiny.reference(padded_model)
    for size, one in enumerate(made, 1):
        assert part(one, False).count(f"\nu:{'x' * size}</s>\na:") == 2
        wanted = tiny.logprobs(model, one.prompt_ids, one.response_ids, 0.8) * torch.tensor(one.loss_mask)
        torch.testing.assert_close(torch.tensor(one.logprobs), wanted, atol=1e-4, rtol=0)
    assert any(token >= len(TOKENS) for one in made for token in one.response_ids)
    assert sum(counts) == len(made[0].prompt_ids) + sum(len(one.response_ids) - 1 for one in made)


def test_a_single_turn_and_templates_that_allow_no_more(user, padded_model):
    local = LocalSampler(load_model(ModelConfig(path=padded_model), tiny.device()))
    (rollout,) = play(local, prompt="plain", params=SamplingParams(max_new_tokens=30))
    own = rollout.trajectories[0].response_ids
    assert rollout.completion == "".join(TOKENS[i] for i in own if i not in (1, 2, 3) and i < len(TOKENS))
    assert (rollout.messages, rollout.metrics) == ([{"role": "assistant", "content": rollout.completion}], {})
    with pytest.raises(ConfigError, match=r"rollout\.agent needs a chat template"):
        play(local, text=tokenizer(None), agent="users:any")
    with pytest.raises(ConfigError, match="leaves out the model's earlier turns"):
        play(Script("a"), [{"size": 1}], text="{{ messages[-1].content }}", environment=user(ThreeSteps))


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
def test_an_agent_gives_the_trajectory_that_tools_give(user, text):
    script = Script("ab " + call("add", a=40, b=2), "done")
    (wanted,) = play(script, text=text, tools=[user(add)])
    for rollout in play(script, [{}, {"stream": True}], text=text, agent=user(with_tools)):
        (made,) = rollout.trajectories
        assert made.response_ids == wanted.trajectories[0].response_ids
        assert made.loss_mask == wanted.trajectories[0].loss_mask
        assert (rollout.reward, rollout.completion, rollout.metrics) == (1, "ab\ndone", wanted.metrics)
        assert results(rollout) == ["42"]
    assert not script.episodes


def test_calls_that_extend_no_other_begin_a_trajectory_of_the_same_episode(user):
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


def test_what_the_endpoint_cannot_honour_is_refused_by_name(user):
    picture = [{"role": "user", "content": [{"type": "image_url"}]}]
    bad = [{"n": 2}, {"stop": ["x"]}, {"tool_choice": "required"}, {"max_tokens": 0}, {"messages": []}, {"tools": [{}]}]
    answers = []

    def agent(row, url):
        with httpx.Client(verify=False) as http:
            for extra in [*bad, {"messages": picture}, {"messages": [5]}, {"n": 1, "logprobs": False}]:
                answers.append(http.post(f"{url}/chat/completions", json={"messages": QUESTION} | extra))
            answers.append(http.get(url.replace(url.split("/")[3], "guess") + "/models"))

    play(Script("done"), agent=user(agent))
    assert [answer.status_code for answer in answers] == [400] * 8 + [200, 404]
    assert all(f"`{next(iter(extra))}`" in answer.text for extra, answer in zip(bad, answers, strict=False))
    assert answers[0].url.host == "127.0.0.1"


def test_an_agent_that_fails_costs_only_its_episode(user):
    stopped = threading.Event()

    async def agent(row, url):
        if row["does"] == "crash":
            raise KeyError("oops")
        if row["does"] == "hang":
            try:
                await asyncio.sleep(1000)
            finally:
                stopped.set()
        if row["does"] != "nothing":
            httpx.post(f"{url}/chat/completions", json={"messages": QUESTION}, verify=False)
        return float("nan") if row["does"] == "nan" else 1

    rows = [{"does": does} for does in ("crash", "hang", "nothing", "nan", "well")]
    *failed, well = play(Script("done"), rows, agent=user(agent), tool_timeout_seconds=1)
    wanted = ["test_agents.py, line", "tool_timeout_seconds", "never called", "not a finite number"]
    assert [want in rollout.error for want, rollout in zip(wanted, failed, strict=True)] == [True] * 4
    assert (well.reward, any(rollout.trajectories for rollout in failed), stopped.wait(30)) == (1, False, True)


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"params": SamplingParams(max_new_tokens=135)}])
def test_an_agent_past_a_limit_is_truncated_and_gives_its_reward(user, limit):
    (rollout,) = play(Script(call("add", a=1)), agent=user(with_tools), **limit)
    assert (rollout.reward, rollout.metrics["turns"], rollout.trajectories[0].truncated) == (0, 2, True)


def test_an_agent_that_never_stops_is_truncated(user):
    def agent(row, url):
        while True:
            httpx.post(f"{url}/chat/completions", json={"messages": QUESTION}, verify=False).raise_for_status()

    (rollout,) = play(Script("more"), agent=user(agent), max_turns=2)
    assert (rollout.error, [made.truncated for made in rollout.trajectories]) == (None, [True, True])


def test_a_pause_counts_neither_against_an_agent_nor_its_client(user, monkeypatch):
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

    (rollout,) = play(Slow("done"), agent=user(agent), tool_timeout_seconds=0.8, drive=with_a_pause(started, 1))
    assert (rollout.error, rollout.reward) == (None, 1)


@pytest.mark.parametrize("kind", ["tools", "agent"])
def test_the_samplers_error_ends_the_run_whatever_the_agent_does(user, padded_model, kind):
    async def agent(row, url):
        with contextlib.suppress(Exception):
            await three_turns(row, url)
        return 1

    local = LocalSampler(load_model(ModelConfig(path=padded_model), tiny.device()))
    local.sleep()
    with pytest.raises(RuntimeError, match="needs load_weights"):
        play(local, **({"tools": [user(add)]} if kind == "tools" else {"agent": user(agent)}))
