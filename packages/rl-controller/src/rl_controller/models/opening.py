"""The ids that every sequence of a model begins with: BOS or nothing, for nearly all."""

import itertools
import re

from transformers import PreTrainedTokenizerBase


def opening_ids(tokenizer: PreTrainedTokenizerBase, text: str = "a") -> list[int]:
    """That a tokenizer names a `bos_token` doesn't say that the model uses it. GPT-2's and SmolLM2's don't."""
    probe = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    added = len(list(itertools.takewhile(bool, probe["special_tokens_mask"])))
    if not added and tokenizer.bos_token_id is not None and re.search(r"\bbos_token\b", str(tokenizer.chat_template)):
        return [tokenizer.bos_token_id]
    return list(probe["input_ids"][:added])


def opened(ids: list[int], opening: list[int]) -> list[int]:
    """With the opening exactly once, however often the text spelt it."""
    start = 0
    while opening and ids[start : start + len(opening)] == opening:
        start += len(opening)
    return opening + ids[start:]
