"""Scripted policies and small chat templates, for tests of episodes."""

import asyncio
import contextlib
import json
import string
import sys
import threading
import time
import types

import cloudpickle
import numpy as np
import openai
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_config import DataConfig, RolloutConfig
from rl_rollout import Generation, SamplingParams, Task, load_agent
from rl_rollout.stops import stop_length

# Otherwise each host process would import this module, and torch with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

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


def user(thing):
    """Makes an object loadable, and returns the setting that names it."""
    cloudpickle.register_pickle_by_value(sys.modules[thing.__module__])
    setattr(sys.modules.setdefault("users", types.ModuleType("users")), thing.__name__, thing)
    return f"users:{thing.__name__}"


def play(
    sampler,
    rows=({},),
    text=HERMES,
    prompt=QUESTION,
    params=None,
    context=None,
    drive=asyncio.run,
    data=None,
    objects=None,
    **settings,
):
    tokens = tokenizer(text) if isinstance(text, str) else text
    config, data = RolloutConfig(**settings), DataConfig(**data or {})
    agent = load_agent(config, tokens, frozenset(), context, data=data, **objects or {})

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


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def with_a_pause(started, seconds):
    """Stops the event loop once `started()` is true, as training does, and has another thread go on with it."""

    def drive(work):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(work)
            loop.run_until_complete(asyncio.to_thread(eventually, started))
            time.sleep(seconds)
            (thread := threading.Thread(target=loop.run_until_complete, args=(task,))).start()
            thread.join()
            return task.result()

    return drive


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


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=(), eos="<|im_end|>"):
    """One token for each byte, and these added ones."""
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens([AddedToken(token, special=False, normalized=False) for token in plain])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=chat_template)


class Says:
    """A policy for one episode, which writes each of `turns` up to the first stop that it is given."""

    def __init__(self, tokens, *turns):
        self.tokens, self.turns, self.requests = tokens, list(turns), []

    def episode(self, prompt_ids):
        return contextlib.nullcontext()

    async def generate(self, request):
        self.requests.append(request)
        ids, params = self.tokens.encode(self.turns.pop(0)), request.params
        ends = [place + 1 for place, token in enumerate(ids) if token in params.stop_ids]
        ends += filter(None, [stop_length(self.tokens, ids, params.stop)])
        ids = ids[: min(ends, default=None)]
        return Generation(np.array(ids), np.zeros(len(ids)), "stop" if ends else "length", [(0, 0)])

    @property
    def history(self):
        """What it was given after the prompt, for its last turn."""
        return self.tokens.decode(list(self.requests[-1].history))


def say(tokens, *turns, row=None, **settings):
    """One episode, and the policy that played it."""
    policy = Says(tokens, *turns)
    return play(policy, [row or {}], text=tokens, **settings)[0], policy
