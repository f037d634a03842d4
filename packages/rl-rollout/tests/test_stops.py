"""Stop strings, against decoding each prefix of a sample."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from episodes import byte_tokenizer
from rl_rollout import Request, SamplingParams
from rl_rollout.stops import kept_length, stop_length

PIECES = ["a", "b", "ab", " ", "é", "猫", "<|im_end|>"]


def with_byte_fallback():
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab", " "]
    core = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, [("a", "b")], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


@pytest.mark.parametrize("build", [byte_tokenizer, with_byte_fallback])
def test_a_sample_ends_with_the_token_that_completes_a_stop_wherever_the_search_begins(build):
    tokens, rng, found = build(), random.Random(0), 0
    for _ in range(200):
        ids = tokens.encode("".join(rng.choices(PIECES, k=25)))
        stop = ["".join(rng.choices(PIECES, k=rng.randint(1, 3))) for _ in range(2)]
        ends = (end for end in range(1, len(ids) + 1) if any(text in tokens.decode(ids[:end]) for text in stop))
        wanted = next(ends, None)
        assert stop_length(tokens, ids, stop, rng.randrange(wanted or len(ids))) == wanted
        found += wanted is not None
    assert 50 < found < 190


def test_ids_that_the_tokenizer_lacks_count_as_no_text():
    tokens = byte_tokenizer()
    a, b = tokens.encode("ab")
    assert stop_length(tokens, [9999, a, 9999, b, a], ["ab"]) == 4


def test_a_stop_may_begin_before_an_abort_but_not_in_an_earlier_turn():
    tokens, params = byte_tokenizer(), SamplingParams(stop=("ab",))
    history, ids = tokens.encode("xa"), tokens.encode("bab")
    assert kept_length(tokens, Request([1], params, history=history, resumed=1), ids) == 1
    assert kept_length(tokens, Request([1], params, history=history), ids) == 3
