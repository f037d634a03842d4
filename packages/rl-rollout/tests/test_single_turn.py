"""What a single turn's text, thinking and reply are, and what ends it."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from episodes import CHATML, QUESTION, byte_tokenizer, say
from rl_config import ConfigError
from rl_rollout import SamplingParams

END, SPECIAL = "<|im_end|>", ["<|im_start|>", "<|im_end|>"]
PREFILLED = {"continue_final_message": True}


@pytest.mark.parametrize("kind", ["text", "added", "special"])
@pytest.mark.parametrize(("opener", "closer"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize("by_prompt", [False, True])
def test_thinking_is_split_from_the_reply(kind, opener, closer, by_prompt):
    text = CHATML.replace("assistant\n", f"assistant\n{opener}\n") if by_prompt else CHATML
    pair = [opener, closer]
    tokens = byte_tokenizer(text, SPECIAL + pair * (kind == "special"), pair * (kind == "added"))
    start = "" if by_prompt else f"{opener}\n"
    whole, _ = say(tokens, f"{start}1{closer}7{END}")
    assert (whole.completion, whole.thinking, whole.reply) == (f"{opener}\n1{closer}7", "1", "7")
    for end in (END, ""):
        unfinished, _ = say(tokens, f"{start}It is 7{end}")
        assert (unfinished.thinking, unfinished.reply) == ("It is 7", "")


def test_markers_that_only_the_tokenizer_knows_and_a_thinking_that_the_prompt_closed():
    rollout, _ = say(byte_tokenizer(special=[*SPECIAL, "<|reason|>", "<|/reason|>"]), f"<|reason|>1<|/reason|>7{END}")
    assert (rollout.thinking, rollout.reply) == ("1", "7")
    rollout, _ = say(byte_tokenizer(CHATML + "<think></think>"), f"7{END}")
    assert (rollout.completion, rollout.reply, rollout.opening) == ("7", "7", QUESTION)


@pytest.mark.parametrize("special", [SPECIAL, []], ids=["token", "text"])
def test_the_templates_end_of_turn_is_a_stop_unless_the_template_is_not_used(special):
    tokens = byte_tokenizer(special=special, eos="<eos>")
    rollout, _ = say(tokens, f"7{END}Q: 5<eos>")
    assert (rollout.completion, rollout.trajectories[0].truncated) == ("7", False)
    rollout, _ = say(tokens, f"7{END}Q: 5<eos>", prompt="q", data={"chat_template": False})
    assert rollout.completion.endswith("Q: 5")


def test_the_token_that_completes_a_stop_string_is_part_of_the_text():
    rollout, _ = say(byte_tokenizer(), f"<a>7</a>8{END}", params=SamplingParams(stop=("</a>",)))
    assert (rollout.completion, rollout.trajectories[0].truncated) == ("<a>7</a>", False)


@pytest.mark.parametrize(
    ("column", "wanted"),
    [(None, "1 1"), ("", "1 1"), ({"a": 2}, "2 1"), ('{"b": false}', "1 False"), ({"a": None, "b": 2}, "1 2")],
)
def test_a_rows_template_arguments_win(column, wanted):
    tokens, data = byte_tokenizer(CHATML + "{{ a }} {{ b }}"), {"chat_template_kwargs": {"a": 1, "b": 1}}
    _, policy = say(tokens, END, row={"chat_template_kwargs": column}, data=data)
    assert tokens.decode(policy.requests[0].prompt_ids).endswith(f"assistant\n{wanted}")


@pytest.mark.parametrize("column", ["no", [1], {"tokenize": True}, {"enable-thinking": True}])
def test_template_arguments_that_cannot_be_given_are_refused(column):
    with pytest.raises(ConfigError, match="The column chat_template_kwargs"):
        say(byte_tokenizer(), row={"chat_template_kwargs": column})


def test_a_prefill_is_the_start_of_the_text_and_is_not_trained():
    prompt = [*QUESTION, {"role": "assistant", "content": "\\boxed{"}]
    rollout, policy = say(tokens := byte_tokenizer(), f"7}}{END}", prompt=prompt, data=PREFILLED)
    assert tokens.decode(policy.requests[0].prompt_ids).endswith("assistant\n\\boxed{")
    assert (rollout.completion, rollout.opening) == ("\\boxed{7}", QUESTION)
    assert tokens.decode(rollout.trajectories[0].response_ids) == f"7}}{END}"


def test_the_space_after_a_prefill_survives_a_tokenizer_that_drops_a_leading_one():
    core = Tokenizer(models.WordLevel({"?": 0, "▁1": 1, "▁2": 2, "▁q": 3}, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    text = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokens = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=text)
    rollout, _ = say(tokens, "2</s>", prompt=[*QUESTION, {"role": "assistant", "content": "1"}], data=PREFILLED)
    assert rollout.completion == "1 2"
