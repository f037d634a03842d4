"""Each family's way of writing a tool call, on a small template that writes calls and results as the family's does."""

import pytest
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from episodes import CHATML, QUESTION, byte_tokenizer, call, results, say, user
from rl_config import ConfigError, DataConfig
from rl_rollout.environments.schemas import describe
from rl_rollout.template import ChatTemplate

END = "<|im_end|>"
SPECIAL = ["<|im_start|>", END]
SCHEMAS = "{{ tools | tojson if tools }}"
CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
ARGUMENTS = "{% for k, v in f.arguments.items() %}"


def chat(one_call, result="{{ m.content }}"):
    content = "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
    return SCHEMAS + CHATML.replace("{{ m.content }}", content + CALLS + one_call + "{% endfor %}")


GLM = (
    SCHEMAS
    + "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}"
    + CALLS
    + "<tool_call>{{ f.name }}"
    + ARGUMENTS
    + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
GPT_OSS = (
    SCHEMAS + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA = (
    SCHEMAS + "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<tool_response|>"
    "{% else %}<|turn>{{ m.role }}:{{ m.content }}"
    + CALLS
    + "<|tool_call>call:{{ f.name }}{{ '{' }}"
    + ARGUMENTS
    + '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>'
    "{% endfor %}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant:<|channel>thought<channel|>' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
MISTRAL = "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
# A template, its special tokens, a call, a broken one, the last turn, and what follows the call.
FAMILIES = {
    "glm": (
        GLM,
        ["<|user|>", "<|assistant|>", "<|observation|>"],
        "<think>hm</think><tool_call>kinds\n<arg_key>code</arg_key>\n<arg_value>1.10</arg_value>"
        "<arg_key>n</arg_key><arg_value>4</arg_value></tool_call><|observation|>",
        "<tool_call>kinds(OOPS)</tool_call><|observation|>",
        "8<|user|>",
        "{}<|assistant|>",
    ),
    "gpt-oss": (
        GPT_OSS,
        [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "return")],
        ANALYSIS + '<|channel|>commentary to=functions.kinds <|constrain|>json<|message|>{"code":"1.10","n":4}<|call|>',
        " to=functions.kinds<|channel|>commentary json<|message|>{OOPS<|call|>",
        "<|channel|>final<|message|>8<|return|>",
        "<|start|>tool<|message|>{}<|end|><|start|>assistant",
    ),
    "gemma 4": (
        GEMMA,
        ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'],
        '<|channel>thought\nhm<channel|><|tool_call>call:kinds{code:<|"|>1.10<|"|>,n:4}<tool_call|><|tool_response>',
        "<|tool_call>OOPS<tool_call|><|tool_response>",
        "8<turn|>",
        "{}<tool_response|>",
    ),
    "lfm2": (
        chat(""),
        ["<|tool_call_start|>", "<|tool_call_end|>", *SPECIAL],
        f"<think>hm</think><|tool_call_start|>[kinds(code='1.10', n=4)]<|tool_call_end|>{END}",
        f"<|tool_call_start|>[kinds(OOPS)]<|tool_call_end|>{END}",
        f"8{END}",
        f"\n<|im_start|>tool\n{{}}{END}\n<|im_start|>assistant\n",
    ),
    "mistral": (
        chat(MISTRAL, "{{ m.tool_call_id }} {{ m.content }}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", *SPECIAL],
        f'[THINK]hm[/THINK][TOOL_CALLS]kinds[CALL_ID]abc123xyz[ARGS]{{"code": "1.10", "n": 4}}{END}',
        f"[TOOL_CALLS]kinds[ARGS]OOPS{END}",
        f"8{END}",
        f"\n<|im_start|>tool\nabc123xyz {{}}{END}\n<|im_start|>assistant\n",
    ),
}


def kinds(code: str, n: int):
    return repr((code, n))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_call_is_made_and_a_broken_one_is_kept_as_written(family):
    text, special, good, broken, last, after = FAMILIES[family]
    tokens, tools = byte_tokenizer(text, special, eos="<eos>"), [user(kinds)]
    if family == "lfm2" and "python-call-list" not in CONTENT_PARSERS:
        with pytest.raises(ConfigError, match="newer transformers"):
            say(tokens, tools=tools)
        return
    rollout, policy = say(tokens, good + "junk", last + "junk", tools=tools)
    assert policy.history == good + after.format("('1.10', 4)")
    assert (rollout.thinking, rollout.reply, rollout.metrics["tool_errors"]) == ("hm", "8", 0)

    rollout, policy = say(tokens, broken, last, tools=tools)
    assert rollout.messages[0].keys() == {"role", "content"}
    assert broken.startswith(rollout.messages[0]["content"])
    assert "OOPS" in rollout.messages[0]["content"]
    assert "can't be read" in policy.history
    assert (rollout.reply, rollout.metrics["tool_errors"]) == ("8", 1)


def test_an_id_that_the_template_refuses_is_replaced():
    tokens = byte_tokenizer(chat("{{ raise_exception('nine') if c.id | length != 9 }}" + MISTRAL))
    both = '[TOOL_CALLS]kinds[CALL_ID]x[ARGS]{"code": 1, "n": 2}[TOOL_CALLS]kinds[ARGS]{"code": "", "n": "3"}'
    rollout, _ = say(tokens, both + END, END, tools=[user(kinds)])
    assert results(rollout) == ["('1', 2)", "('', 3)"]
    assert [len(message["tool_call_id"]) for message in rollout.messages[1:3]] == [9, 9]


@pytest.mark.parametrize(
    ("opened", "turn", "made"),
    [
        ("<think>\n", "maybe CALL", 0),
        ("<think>\n", "maybe CALL</think>", 0),
        ("<think>\n", "hm</think>CALL", 1),
        ("", "<think>maybe CALL", 0),
        ("", "maybe CALL</think>", 0),
        ("", "[THINK]CALL[/THINK]CALL", 1),
        ("", call("kinds", code="<think>", n=1), 1),
        ("", call("kinds", code="<think>a</think>", n=1), 1),
    ],
)
def test_a_call_in_the_thinking_is_not_made(opened, turn, made):
    tokens = byte_tokenizer(CHATML.replace("assistant\n", "assistant\n" + opened))
    rollout, _ = say(tokens, turn.replace("CALL", call("kinds", code="a", n=1)) + END, END, tools=[user(kinds)])
    assert (rollout.metrics["tool_calls"], rollout.metrics["tool_errors"]) == (made, 0)


def with_response_template(one_call, **field):
    tokens = byte_tokenizer(chat(one_call))
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": {"repeats": True, "transform": transform, **field}, "content": {"content": "text"}}
    tokens.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return tokens


def test_a_response_template_may_close_a_call_with_the_end_of_the_turn():
    field = {"open_pattern": r"RUN (?P<name>\w+) ", "close": f";{END}", "content": "json"}
    tokens = with_response_template("RUN {{ f.name }} {{ f.arguments | tojson }};", **field)
    rollout, _ = say(tokens, f'So. RUN kinds {{"code": "a", "n": 4}};{END}', f"8{END}", tools=[user(kinds)])
    assert (results(rollout), rollout.completion) == (["('a', 4)"], "So.\n8")


@pytest.mark.parametrize("code", ["12345", "1.10", "true", "null", '"quoted"', '{"a":1}'])
def test_a_text_argument_stays_as_it_was_written(code):
    as_json = {"name": "json", "args": {"allow_non_json": True}}
    reading = {"tag_pattern": r"(?P<key>\w+)=(?P<value>[^;]*);", "value_parser": as_json}
    field = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "xml-inline", "content_args": reading}
    tokens = with_response_template("<do {{ f.name }}>" + ARGUMENTS + "{{ k }}={{ v }};{% endfor %}</do>", **field)
    rollout, _ = say(tokens, f"<do kinds>code={code};n=4;</do>{END}", END, tools=[user(kinds)])
    assert results(rollout) == [repr((code, 4))]


def test_a_list_from_a_tool_is_text_in_the_messages_and_a_list_in_the_results():
    def rows():
        return [(1, "a")]

    both = call("rows") + call("kinds", code="", n=1)
    rollout, _ = say(byte_tokenizer(), both + END, END, tools=[user(rows), user(kinds)])
    assert (results(rollout)[0], rollout.tool_results) == ("[(1, 'a')]", [[(1, "a")], "('', 1)"])


@pytest.mark.parametrize("has_system", [True, False])
def test_the_standalone_template_writes_what_an_episode_trained_on(has_system):
    refusal = "" if has_system else "{{ raise_exception('no') if messages[0].role == 'system' }}"
    tokens, data = byte_tokenizer("\n{{ mood }}" + refusal + CHATML), {"chat_template_kwargs": {"mood": "it's\n"}}
    asked = call("kinds", code="a", n=1)
    rollout, _ = say(tokens, f"So\n{asked}\n{asked}{END}", f"8{END}", tools=[user(kinds)], data=data)
    trained = tokens.decode(rollout.trajectories[0].prompt_ids + rollout.trajectories[0].response_ids)
    options = {"chat_template": ChatTemplate(tokens, data=DataConfig(**data)).standalone(True), "tokenize": False}
    served = tokens.apply_chat_template([*QUESTION, *rollout.messages], [describe(kinds, "").schema()], **options)
    assert served == trained + "\n"
    assert served.startswith(f"\nit's\n<|im_start|>{'system' if has_system else 'user'}")
    assert tokens.apply_chat_template(QUESTION, mood="", **options) == tokens.apply_chat_template(
        QUESTION, tokenize=False
    )
    assert ChatTemplate(byte_tokenizer(GLM)).standalone(with_tools=True) is None
