import numpy as np
import pytest

import tiny
from episodes import byte_tokenizer
from rl_rollout.token_bytes import Decoder


def test_the_table_gives_the_tokenizers_text_also_for_broken_characters_and_added_tokens(monkeypatch):
    tokenizer = byte_tokenizer(special=["<|im_start|>", "<|im_end|>", "<｜end▁of｜>"], plain=["two words", "é", "\n\n"])  # noqa: RUF001
    random = np.random.default_rng(0)
    rows = [random.integers(len(tokenizer) + 3, size=size) for size in range(300)]
    rows.append(np.array(tokenizer.encode("Größe 12 € 😀 , isn't")))
    wanted = np.arange(len(tokenizer) + 1) < len(tokenizer)
    wanted[[65, tokenizer.eos_token_id]] = False
    expected = [tokenizer.decode([id for id in ids if id < len(tokenizer) and wanted[id]]) for ids in rows]
    decode = Decoder(tokenizer, wanted)
    assert decode(rows[-1]) == expected[-1]
    monkeypatch.setattr(type(tokenizer), "decode", None)
    assert list(map(decode, rows)) == expected


@pytest.mark.parametrize("kind", ["not bytes", "own decoding"])
def test_any_other_tokenizer_decodes_by_itself(kind, monkeypatch):
    tokenizer = tiny.tokenizer() if kind == "not bytes" else byte_tokenizer()
    if kind == "own decoding":
        decode = type(tokenizer).decode
        monkeypatch.setattr(type(tokenizer), "decode", lambda *given, **more: decode(*given, **more).replace(" ,", ","))
    ids = np.array(tokenizer.encode("one , two"))
    assert Decoder(tokenizer, np.ones(len(tokenizer) + 1, bool))(ids) == tokenizer.decode(ids)
