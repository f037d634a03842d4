"""The settings of the chat template, from a config to the prompts, the stops and the exported template."""

import pytest

import tiny
from episodes import CHATML, QUESTION, byte_tokenizer
from rl_config import ConfigError, load_config
from rl_trainer.data import Example
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.export.prompting import trained_template

PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A base model with a context of 256, whose tokenizer has one token more than its embedding."""
    tokens = byte_tokenizer(PLAIN, plain=["<eos>", "<note>"], eos="<eos>")
    ends = {"bos_token_id": None, "eos_token_id": tokens.eos_token_id}
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), vocab_size=len(tokens) - 1, **ends)
    tokens.save_pretrained(folder)
    return folder


def load(model, folder, *settings):
    (folder / "config.yaml").write_text(f"model: {{path: {model}}}")
    return Vocabulary.load(load_config(folder / "config.yaml", list(settings)))


def examples(*prompts):
    return [Example(prompt, None, {}, f"line {number}") for number, prompt in enumerate(prompts, 1)]


def test_an_own_template_gets_its_arguments_ends_the_turn_and_is_exported(model, tmp_path):
    assert trained_template(load(model, tmp_path)) is None
    (file := tmp_path / "own.jinja").write_text(CHATML + "{{ '<think></think>' if think is false }}", "utf-8-sig")
    vocabulary = load(model, tmp_path, f"model.chat_template={file}", "data.chat_template_kwargs.think=false")
    (prompt,) = PromptMaker(vocabulary).prompts(examples("q"), "train")
    assert prompt.text == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think></think>"
    assert vocabulary.stop_ids == set(vocabulary.tokenizer.convert_tokens_to_ids(["<eos>", "<|im_end|>"]))
    options = {"chat_template": trained_template(vocabulary), "tokenize": False, "add_generation_prompt": True}
    assert byte_tokenizer().apply_chat_template(QUESTION, **options) == prompt.text


@pytest.mark.parametrize("content", [None, b"\xff", b"chatml", b'{\n "chat_template": "{{ messages }}"}'])
def test_a_file_that_is_no_template_is_refused(model, tmp_path, content):
    if content:
        (tmp_path / "own").write_bytes(content)
    with pytest.raises(ConfigError, match=r"model\.chat_template"):
        load(model, tmp_path, f"model.chat_template={tmp_path / 'own'}")


def test_settings_that_would_do_nothing_are_named(model, tmp_path, caplog):
    with pytest.raises(ConfigError, match=r"data\.continue_final_message would be ignored"):
        load(model, tmp_path, "data.continue_final_message=true", "data.chat_template=false")
    load(model, tmp_path, "data.chat_template_kwargs.enable_thinkng=false")
    assert "data.chat_template_kwargs.enable_thinkng has no effect" in caplog.text


def test_a_token_that_the_embedding_lacks_is_named_with_its_row(model, tmp_path):
    with pytest.raises(ConfigError, match="line 2: this prompt has the token <note>"):
        PromptMaker(load(model, tmp_path)).prompts(examples("q", "a <note>"), "train")


def test_validation_drops_only_what_cannot_fit_the_context(model, tmp_path, caplog):
    vocabulary, rows = load(model, tmp_path, "data.max_prompt_tokens=10"), examples("a" * 10, "a" * 255, "a" * 256)
    assert [len(prompt.ids) for prompt in PromptMaker(vocabulary).prompts(rows, "train")] == [10]
    assert [len(prompt.ids) for prompt in PromptMaker(vocabulary).prompts(rows, "val")] == [10, 255]
    assert "data.val: dropped 1 of 3 prompts that are longer than the model's context" in caplog.text
