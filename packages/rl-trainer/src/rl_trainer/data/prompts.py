"""Renders examples as the model will see them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_config import ConfigError, DataConfig
from rl_trainer.data.examples import Example, Messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_rollout import Agent

# A tokenizer's result is far larger than the ids that are kept of it.
_TEXTS_PER_CALL = 1024


@dataclass(frozen=True)
class Prompt:
    example: Example
    prompt: str | Messages
    """The messages given to the template, system prompt included; or the text, where no template is used."""
    text: str
    ids: list[int]


def tokenize(
    examples: Iterable[Example],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    agent: Agent,
    *,
    key: str,
    context_length: int | None = None,
) -> tuple[list[Prompt], int]:
    """The prompts that fit, in order, and the number that were dropped as overlong."""
    examples = list(examples)
    if not examples:
        return [], 0
    no_template = _why_no_template(config, tokenizer)
    rendered = [_plain(e, no_template) if no_template else _chat(e, config, agent) for e in examples]
    encoded = _encode([text for _, text in rendered], tokenizer)
    prompts = [Prompt(e, *shown, ids) for e, shown, ids in zip(examples, rendered, encoded, strict=True)]
    for prompt in prompts:
        if not prompt.ids and prompt.example.prompt:
            raise ConfigError(f"{prompt.example.origin}: the model's tokenizer turns this prompt into no tokens.")

    limit = config.max_prompt_tokens if context_length is None else min(config.max_prompt_tokens, context_length - 1)
    kept = [prompt for prompt in prompts if len(prompt.ids) <= limit]
    if not kept:
        shortest = min(len(prompt.ids) for prompt in prompts)
        remedy = f"Raise data.max_prompt_tokens, which is {config.max_prompt_tokens}."
        if context_length is not None and shortest >= context_length:
            remedy = (
                f"That leaves no room for an answer in the model's context of {context_length} tokens, "
                "whatever data.max_prompt_tokens is. Shorten the prompts or choose another model.path."
            )
        raise ConfigError(f"{key}: every prompt is too long; the shortest has {shortest} tokens. {remedy}")
    return kept, len(prompts) - len(kept)


def _why_no_template(config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """None if the chat template is to be used."""
    if config.chat_template is False:
        reason = "data.chat_template is false"
    elif tokenizer.chat_template:
        return None
    else:
        reason = "the model's tokenizer has no chat template"
    if config.chat_template is True:
        raise ConfigError(f"data.chat_template is true, but {reason}. Use a chat model, or set it to auto.")
    if config.system_prompt:
        raise ConfigError(f"data.system_prompt needs a chat template, but {reason}. Put its text into the prompts.")
    return reason


def _plain(example: Example, reason: str) -> tuple[str | Messages, str]:
    if not isinstance(example.prompt, str):
        raise ConfigError(f"{example.origin}: a list of messages needs a chat template, but {reason}.")
    return example.prompt, example.prompt


def _chat(example: Example, config: DataConfig, agent: Agent) -> tuple[str | Messages, str]:
    given = example.prompt or []
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if config.system_prompt and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": config.system_prompt}, *messages]
    try:
        return messages, agent.render(messages, example.row) if example.prompt else ""
    except Exception as error:  # A template is a program, and may raise anything.
        raise ConfigError(f"{example.origin}: the model's chat template fails on this prompt: {error}") from None


def _encode(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    """Ids that begin with the model's opening exactly once, whether or not the text spells it, and get no EOS."""
    opening = _opening(tokenizer, texts[0])
    for batch in itertools.batched(texts, _TEXTS_PER_CALL):
        for ids in tokenizer(list(batch), add_special_tokens=False, verbose=False)["input_ids"]:
            while opening and ids[: len(opening)] == opening:
                del ids[: len(opening)]
            yield opening + ids


def _opening(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """What every sequence of this model begins with: BOS or nothing, for nearly all.

    That a tokenizer names a `bos_token` doesn't say that the model uses it. GPT-2's and SmolLM2's don't.
    """
    probe = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    added = len(list(itertools.takewhile(bool, probe["special_tokens_mask"])))
    if not added and tokenizer.bos_token_id is not None and re.search(r"\bbos_token\b", str(tokenizer.chat_template)):
        return [tokenizer.bos_token_id]
    return list(probe["input_ids"][:added])
