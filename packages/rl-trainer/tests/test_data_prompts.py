import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rl_config import ConfigError, DataConfig, RolloutConfig
from rl_rollout import AgentLoop, load_agent
from rl_trainer.data import Example, tokenize

WORDS = ["<s>", "</s>", "?", "system", "user", "assistant", "a", "b", "brief"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"
WITH_BOS = "{{ bos_token }}" + TEMPLATE
USER = {"role": "user", "content": "a"}


def tiny(template=None, adds="$A"):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def run(tokenizer, *prompts, context_length=None, agent=None, **settings):
    examples = [Example(prompt, None, {}, f"line {number}") for number, prompt in enumerate(prompts, 1)]
    agent = agent or AgentLoop(tokenizer)
    return tokenize(examples, DataConfig(**settings), tokenizer, agent, key="data.train", context_length=context_length)


@pytest.mark.parametrize(
    ("template", "adds", "chat_template", "prompt", "expected"),
    [
        (None, "$A", "auto", "a", "a"),
        (None, "$A </s>", "auto", "a", "a"),
        (None, "<s> $A", "auto", "a", "<s> a"),
        (None, "<s> $A </s>", "auto", "a", "<s> a"),
        (None, "<s> $A", "auto", "<s>a", "<s> a"),
        (TEMPLATE, "$A", "auto", "a", "user a assistant"),
        (TEMPLATE, "<s> $A", True, "a", "<s> user a assistant"),
        (WITH_BOS, "<s> $A </s>", "auto", "a", "<s> user a assistant"),
        (WITH_BOS, "$A", "auto", [USER], "<s> user a assistant"),
        ("{{ bos_token }}{{ messages[0].content }}", "$A", "auto", "<s>a", "<s> a"),
        (WITH_BOS, "<s> $A", False, "a", "<s> a"),
        (WITH_BOS, "$A", False, "a", "<s> a"),
    ],
)
def test_one_bos_where_the_model_uses_it_and_no_eos(template, adds, chat_template, prompt, expected):
    (result,), _ = run(tiny(template, adds), prompt, chat_template=chat_template)
    assert [WORDS[index] for index in result.ids] == expected.split()


def test_the_system_prompt_goes_to_prompts_that_have_none():
    chat, own = [USER], [{"role": "system", "content": "b"}, USER]
    prompts, _ = run(tiny(TEMPLATE), "a", chat, own, system_prompt="brief")
    added = [{"role": "system", "content": "brief"}, USER]
    assert [prompt.prompt for prompt in prompts] == [added, added, own]
    assert prompts[0].text == "system brief user a assistant"
    assert chat == [USER]


@pytest.mark.parametrize("limit", [{"max_prompt_tokens": 5}, {"context_length": 6}])
def test_length_is_measured_on_the_final_ids(limit):
    prompts, dropped = run(tiny(TEMPLATE, "<s> $A"), "a b", "a b a", "b", **limit)
    assert [(prompt.example.origin, len(prompt.ids)) for prompt in prompts] == [("line 1", 5), ("line 3", 4)]
    assert dropped == 1


def test_length_counts_the_tools_schemas(tmp_path):
    (tmp_path / "kit.py").write_text('def brief():\n    """Is brief."""\n')
    tokenizer = tiny("{% for tool in tools or [] %}<tool_call> {{ tool.function.name }} {% endfor %}" + TEMPLATE)
    agent = load_agent(RolloutConfig(tools=[str(tmp_path / "kit.py")]), tokenizer, frozenset([1]), None)
    assert run(tokenizer, "a", "a b", max_prompt_tokens=5)[1] == 0
    (kept,), dropped = run(tokenizer, "a", "a b", agent=agent, max_prompt_tokens=5)
    assert ([WORDS[index] for index in kept.ids], dropped) == (["?", "brief", "user", "a", "assistant"], 1)


def test_many_prompts_keep_their_order_despite_saved_truncation_and_padding():
    tokenizer = tiny()
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    lengths = [1 + index % 7 for index in range(1100)]
    prompts, _ = run(tokenizer, *("a " * length for length in lengths))
    assert [len(prompt.ids) for prompt in prompts] == lengths


@pytest.mark.parametrize(
    ("template", "prompts", "settings", "expected"),
    [
        (None, ["a b a b", "a b a"], {"max_prompt_tokens": 2}, "data.train: .* 3 tokens. Raise data.max_prompt_tokens"),
        (None, ["a b a"], {"context_length": 3}, "context of 3 tokens"),
        (None, ["a"], {"chat_template": True}, "data.chat_template is true, but .* no chat template"),
        (None, ["a", [USER]], {}, "line 2: .* no chat template"),
        (TEMPLATE, [[USER]], {"chat_template": False}, "line 1: .* data.chat_template is false"),
        (None, ["a"], {"system_prompt": "b"}, "data.system_prompt needs a chat template"),
        (TEMPLATE, ["a"], {"system_prompt": "b", "chat_template": False}, "data.system_prompt needs"),
        ("{{ raise_exception('One turn') if messages[1] }}a", ["a", [USER, USER]], {}, "line 2: .* One turn"),
        ("{{ '' }}", ["a"], {}, "line 1: .* no tokens"),
    ],
)
def test_refusals(template, prompts, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        run(tiny(template), *prompts, **settings)


def test_a_row_without_a_prompt_is_left_to_its_environment():
    (alone, _), _ = run(tiny(WITH_BOS), "", "a", system_prompt="brief")
    assert (alone.prompt, alone.text, alone.ids) == ([{"role": "system", "content": "brief"}], "", [])
    assert run(tiny(), "")[0][0].prompt == []


def test_a_huge_prompt_is_dropped():
    prompts, dropped = run(tiny(), "a" + " " * 300_000 + "b", "b", max_prompt_tokens=2)
    assert ([prompt.text for prompt in prompts], dropped) == (["b"], 1)


class Counting(AgentLoop):
    rendered = 0

    def render(self, messages, row):
        self.rendered += 1
        return super().render(messages, row)


def test_ids_are_cached_until_anything_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def start(last="b", template=TEMPLATE, adds="$A", fingerprint="", **settings):
        """Whether the cache was used, and the ids."""
        agent = Counting(tokenizer := tiny(template, adds))
        agent.fingerprint = fingerprint
        prompts, _ = run(tokenizer, "a", "a b a", last, agent=agent, **{"max_prompt_tokens": 4} | settings)
        return agent.rendered < 3, [prompt.ids for prompt in prompts]

    _, ids = start()
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr("rl_trainer.data.prompts.CACHED_FROM", 3)
    assert [start(), start()] == [(False, ids), (True, ids)]
    (file,) = tmp_path.glob("rl-stack/*/*")
    for damaged in b"", file.read_bytes()[:-1], file.read_bytes()[:-4] + bytes(4):
        file.write_bytes(damaged)
        assert [start(), start()] == [(False, ids), (True, ids)]
    changes = {
        "last": "a",
        "template": TEMPLATE + "{# #}",
        "adds": "<s> $A",
        "fingerprint": "x",
        "max_prompt_tokens": 5,
    }
    assert not any(start(**{name: value})[0] for name, value in changes.items())
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert start() == (False, ids)


def test_no_examples_are_no_mistake():
    prompts, dropped = run(tiny())
    assert (list(prompts), dropped) == ([], 0)


def test_a_real_tokenizer_gives_the_ids_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = " Ship five crêpes.\n"
    (chat,), _ = run(tokenizer, text)
    (plain,), _ = run(tokenizer, text, chat_template=False)
    messages = [{"role": "user", "content": text}]
    assert chat.ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert plain.ids == tokenizer.encode(text)
