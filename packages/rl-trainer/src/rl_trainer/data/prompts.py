"""Renders examples as the model will see them."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, overload

from rl_config import ConfigError, DataConfig
from rl_trainer.data import cache
from rl_trainer.data.examples import Example, as_messages
from rl_trainer.data.pictures import Messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_controller.media import Media
    from rl_controller.models import Processor
    from rl_rollout import AgentLoop

# A tokenizer's result is far larger than the ids that are kept of it.
_TEXTS_PER_CALL = 1024
CACHED_FROM = 5000
_CACHE_FORMAT = 1


@dataclass(frozen=True)
class Prompt:
    example: Example
    prompt: str | Messages
    """The messages given to the template, system prompt included; or the text, where no template is used."""
    ids: list[int]
    _render: Callable[[Example], str] = field(repr=False, compare=False)
    media: Media | None = None

    @functools.cached_property
    def text(self) -> str:
        return self._render(self.example)


@dataclass(frozen=True)
class _Renderer:
    config: DataConfig
    agent: AgentLoop
    no_template: str | None
    processor: Processor | None

    def prompt(self, example: Example) -> str | Messages:
        given = example.prompt or []
        if self.no_template:
            if given and not isinstance(given, str):
                raise ConfigError(
                    f"{example.origin}: a list of messages needs a chat template, but {self.no_template}."
                )
            return given
        return with_system_prompt(as_messages(given), self.config)

    def text(self, example: Example) -> str:
        """Empty for a row without a prompt, which its environment or agent writes."""
        if isinstance(prompt := self.prompt(example) if example.prompt else "", str):
            return prompt
        try:
            return self.agent.render(prompt, example.row)
        except ConfigError as error:
            raise ConfigError(f"{example.origin}: {error}") from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise ConfigError(f"{example.origin}: the model's chat template fails on this prompt: {error}") from None

    def illustrated(self, example: Example) -> tuple[list[int], Media]:
        from rl_controller.models import opening_ids

        if not (self.processor and example.pictures):
            raise ConfigError(f"{example.origin}: this row's pictures need the processor of a vision-language model.")
        text, pictures = self.text(example), example.pictures.read(example.origin)
        try:
            return self.processor.encode(text, *pictures, opening_ids(self.processor.tokenizer, text[:1000]))
        except Exception as error:  # Its checks of settings and of shapes raise all kinds.
            raise ConfigError(f"{example.origin}: the model's processor fails on this row: {error}") from None


class Prompts(Sequence[Prompt]):
    """The prompts that fit, made on demand from `examples`."""

    def __init__(self, examples: list[Example], prompt_at: Callable[[int], Prompt]) -> None:
        self.examples, self._prompt_at = examples, prompt_at

    def __len__(self) -> int:
        return len(self.examples)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        at = range(len(self))[index]
        return [self._prompt_at(each) for each in at] if isinstance(at, range) else self._prompt_at(at)


def joined(examples: Sequence[Example], parts: Sequence[Prompts]) -> Prompts:
    """The prompts of several parts, in the order of `examples`, from which all were made."""
    if len(parts) == 1:
        return parts[0]
    part_of = {id(example): number for number, part in enumerate(parts) for example in part.examples}
    kept = [example for example in examples if id(example) in part_of]
    numbers, counters = array("I", (part_of[id(example)] for example in kept)), [itertools.count() for _ in parts]
    places = array("I", (next(counters[number]) for number in numbers))
    return Prompts(kept, lambda at: parts[numbers[at]][places[at]])


def _fitting(examples: Sequence[Example], numbers: array[int], limit: int, renderer: _Renderer) -> Prompts:
    """`numbers` holds each example's length, then the ids of those that fit.

    Pictures are processed each time that their prompt is made. They count in a length only if it is over the limit.
    """
    kept = [example for example, length in zip(examples, numbers, strict=False) if length <= limit]
    lengths = (length for length in numbers[: len(examples)] if length <= limit)
    starts = array("Q", itertools.accumulate(lengths, initial=len(examples)))

    def prompt_at(at: int) -> Prompt:
        example, ids = kept[at], numbers[starts[at] : starts[at + 1]]
        final, media = renderer.illustrated(example) if example.pictures else (ids.tolist(), None)
        return Prompt(example, renderer.prompt(example), final, renderer.text, media)

    return Prompts(kept, prompt_at)


def tokenize(
    examples: Sequence[Example],
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    agent: AgentLoop,
    *,
    key: str,
    context_length: int | None = None,
    processor: Processor | None = None,
    vocab_size: int | None = None,
) -> tuple[Prompts, int]:
    """The prompts that fit, in order, and the number that were dropped as overlong.

    `vocab_size` is the number of rows of the model's embedding, which a tokenizer with added tokens may exceed.
    """
    if not examples:
        return joined([], []), 0
    renderer = _Renderer(config, agent, why_no_template(config, tokenizer), processor)
    limit = config.max_prompt_tokens if context_length is None else min(config.max_prompt_tokens, context_length - 1)
    cached = len(examples) >= CACHED_FROM and not any(example.pictures for example in examples)
    name = _cache_key(examples, renderer, tokenizer, (limit, vocab_size)) if cached else None
    if not (numbers := cache.load(name) if name else None):
        numbers = _encode(examples, renderer, tokenizer, limit, vocab_size)
        if name:
            cache.store(name, numbers)
    if not (kept := _fitting(examples, numbers, limit, renderer)):
        shortest = min(numbers)
        remedy = f"Raise data.max_prompt_tokens, which is {config.max_prompt_tokens}."
        if context_length is not None and shortest >= context_length:
            remedy = (
                f"That leaves no room for an answer in the model's context of {context_length} tokens, "
                "whatever data.max_prompt_tokens is. Shorten the prompts or choose another model.path."
            )
        raise ConfigError(f"{key}: every prompt is too long; the shortest has {shortest} tokens. {remedy}")
    return kept, len(examples) - len(kept)


def with_system_prompt(messages: Messages, config: DataConfig) -> Messages:
    if config.system_prompt and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": config.system_prompt}, *messages]
    return messages


def why_no_template(config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """None if the chat template is to be used."""
    if config.chat_template is False:
        reason = "data.chat_template is false"
    elif tokenizer.chat_template:
        return None
    else:
        reason = "the model's tokenizer has no chat template"
    if config.chat_template is True:
        raise ConfigError(f"data.chat_template is true, but {reason}. Use a chat model, or set it to auto.")
    for name in ("chat_template_kwargs", "continue_final_message"):
        if getattr(config, name):
            raise ConfigError(f"data.{name} needs a chat template, but {reason}. Set model.chat_template.")
    if config.system_prompt:
        raise ConfigError(f"data.system_prompt needs a chat template, but {reason}. Put its text into the prompts.")
    return reason


def _cache_key(
    examples: Sequence[Example], renderer: _Renderer, tokenizer: PreTrainedTokenizerBase, limits: tuple[int, int | None]
) -> str:
    # The first prompt's text shows what else a template reads, such as today's date.
    probe = renderer.text(examples[0])
    settings = limits, renderer.config.system_prompt, renderer.no_template, renderer.agent.fingerprint
    start = _CACHE_FORMAT, *describe_tokenizer(tokenizer, probe), settings
    return cache.checksum(itertools.chain([start], ((example.prompt, example.row) for example in examples)))


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase, probe: str) -> tuple[Any, ...]:
    """All that decides which ids it gives, for a key of the cache."""
    # This call also clears a saved truncation or padding, which would be part of the tokenizer's description.
    ids = tokenizer(probe[:1000], verbose=False)["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    model = described, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
    return version("transformers"), probe, ids, model


def check_embedded(ids: Sequence[int], rows: int | None, tokenizer: PreTrainedTokenizerBase, subject: str) -> None:
    """Raises if an id is beyond the `rows` of the model's embedding. `subject` begins the message."""
    if rows and max(ids, default=0) >= rows:
        first = next(number for number in ids if number >= rows)
        raise ConfigError(
            f"{subject} has the token {tokenizer.convert_ids_to_tokens(first)}, for "
            f"which the embedding of model.path has no row: its id is {first}, of {rows} rows. "
            "Save the model again after `resize_token_embeddings`, or use its original tokenizer."
        )


def _encode(
    examples: Sequence[Example], renderer: _Renderer, tokenizer: PreTrainedTokenizerBase, limit: int, rows: int | None
) -> array[int]:
    """Ids that begin with the model's opening exactly once, whether or not the text spells it, and get no EOS."""
    from rl_controller.models import opened, opening_ids

    opening, lengths, kept = opening_ids(tokenizer, renderer.text(examples[0])[:1000] or "a"), array("I"), array("I")
    # The start of a huge text is enough to show that it is too long.
    longest = 100_000 + 100 * limit
    growth: dict[tuple[Any, ...], int] = {}
    for batch in itertools.batched(examples, _TEXTS_PER_CALL):
        texts = [renderer.text(example) for example in batch]
        cut = [text[:longest] for text in texts]
        encoded = tokenizer(cut, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        for example, text, ids in zip(batch, texts, encoded, strict=True):
            ids = opened(ids, opening) if example.prompt else []
            if example.prompt and not ids:
                raise ConfigError(f"{example.origin}: the model's tokenizer turns this prompt into no tokens.")
            lengths.append(len(ids) if len(text) <= longest else max(len(ids), limit + 1))
            if example.pictures and lengths[-1] <= limit:
                # The text that a processor writes before a video may join the text before it, so near the limit count.
                known, doubt = growth.get(example.shapes), 4 * len(example.pictures.videos)
                if known is None or abs(len(ids) + known - limit) < doubt:
                    growth[example.shapes] = known = len(renderer.illustrated(example)[0]) - len(ids)
                lengths[-1] += known if len(ids) + known > limit else 0
            if lengths[-1] <= limit:
                check_embedded(ids, rows, tokenizer, f"{example.origin}: this prompt")
                kept.extend(ids)
    return lengths + kept
