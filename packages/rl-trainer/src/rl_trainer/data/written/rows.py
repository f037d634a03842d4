"""Written examples as token ids, and as a batch."""

from __future__ import annotations

import itertools
import logging
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_config import ConfigError
from rl_trainer.data import cache
from rl_trainer.data.prompts import CACHED_FROM, check_embedded, describe_tokenizer
from rl_trainer.data.written.reading import WrittenExample

if TYPE_CHECKING:
    from rl_controller import Batch
    from rl_controller.media import Media
    from rl_trainer.data.vocabulary import Vocabulary
    from rl_trainer.data.written.encoding import Encoded

log = logging.getLogger(__name__)

# A tokenizer's result is far larger than the ids that are kept of it.
_ROWS_PER_CALL = 256
_CACHE_FORMAT = "written 1"


@dataclass(frozen=True)
class WrittenSequence:
    """What the model reads in one go. It ends with the token that ends an assistant's turn."""

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[bool]
    side: int = 0
    """The number of its response. In a pair, 0 is the chosen one."""
    media: Media | None = None

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


@dataclass(frozen=True)
class WrittenRow:
    example: WrittenExample
    sequences: list[WrittenSequence]
    """One for each response, and more where the template rewrites earlier turns."""


def tokenize_written(vocabulary: Vocabulary, examples: Sequence[WrittenExample], split: str) -> WrittenRows:
    """The rows that fit, in order. Those with a sequence of over `data.max_tokens` are dropped and counted."""
    key, most, context = f"data.{split}", vocabulary.config.data.max_tokens, vocabulary.context_length
    tokenizer = _Tokenizer(vocabulary, examples, min(most, context or most))
    numbers = tokenizer.numbers()
    rows = WrittenRows(tokenizer, numbers)
    limit, remedy = f"data.max_tokens={most}", "Raise it."
    if context and context <= most:
        limit, remedy = f"the model's context of {context} tokens", "Shorten them or choose another model.path."
    if examples and not rows:
        shortest = min(numbers[: len(examples)])
        raise ConfigError(f"{key}: every row is longer than {limit}; the shortest has {shortest} tokens. {remedy}")
    if dropped := len(examples) - len(rows):
        log.warning("%s: dropped %d of %d rows that are longer than %s.", key, dropped, len(examples), limit)
    return rows


def written_batch(rows: Iterable[WrittenRow]) -> Batch:
    """A batch with a row for each sequence.

    The sequences of one data row have one `group_id`, and those of one response one `episode_id`. Pairs have `chosen`.
    """
    import torch

    from rl_controller import Batch

    numbered = [(group, row, sequence) for group, row in enumerate(rows) for sequence in row.sequences]
    sequences = [sequence for _, _, sequence in numbered]
    responses = [group * len(row.example.responses) + sequence.side for group, row, sequence in numbered]
    tensors: dict[str, Any] = {
        name: [getattr(sequence, name) for sequence in sequences]
        for name in ("prompt_ids", "response_ids", "loss_mask")
    }
    tensors |= {"group_id": torch.tensor([group for group, _, _ in numbered]), "episode_id": torch.tensor(responses)}
    if any(sequence.side for sequence in sequences):
        tensors["chosen"] = torch.tensor([sequence.side == 0 for sequence in sequences])
    objects: dict[str, list[Any]] = {"row": [row.example.columns for _, row, _ in numbered]}
    objects["source"] = [row.example.source for _, row, _ in numbered]
    if any(sequence.media for sequence in sequences):
        objects["media"] = [sequence.media for sequence in sequences]
    return Batch.from_dict(tensors, objects)


class _Tokenizer:
    """Tokenizes examples into one array, which the cache can keep.

    The array holds each example's length, then the size of each one's record, then the records. An example that is too
    long has none. A record has, for each sequence: its side, its number of pieces, their lengths, and their ids.
    """

    def __init__(self, vocabulary: Vocabulary, examples: Sequence[WrittenExample], limit: int) -> None:
        from rl_rollout.chat import ChatTemplate
        from rl_trainer.data.written.encoding import Encoder
        from rl_trainer.data.written.turns import Turns

        self.examples, self._vocabulary, self._limit = examples, vocabulary, limit
        self._tokenizer, data = vocabulary.tokenizer, vocabulary.config.data
        self._turns = Turns(ChatTemplate(self._tokenizer, vocabulary.stop_ids, data), data)
        self._first_prompt = self._turns.render(examples[0]).sides[0][0][0] if examples else ""
        self._encoder = Encoder(self._tokenizer, self._turns.escaper, self._first_prompt)
        self._growth: dict[tuple[Any, ...], int] = {}

    def numbers(self) -> array[int]:
        if len(self.examples) < CACHED_FROM or any(example.pictures for example in self.examples):
            return self._tokenize()
        key = self._cache_key()
        if not (numbers := cache.load(key)):
            numbers = self._tokenize()
            cache.store(key, numbers)
        return numbers

    def illustrated(self, example: WrittenExample) -> list[tuple[list[int], Media]]:
        """The prompt's ids and the processed pictures, for each of the example's sequences."""
        processor = self._vocabulary.processor
        if not (processor and example.pictures):
            raise ConfigError(
                f"{example.origin}: this row has pictures, but model.path={self._vocabulary.config.model.path} is no "
                "vision-language model of a family that takes them."
            )
        prompts = [pieces[0] for side in self._turns.render(example).sides for pieces in side]
        pictures = example.pictures.read(example.origin)
        try:
            encoded = {text: processor.encode(text, *pictures, self._encoder.opening) for text in set(prompts)}
        except Exception as error:  # Its checks of settings and of shapes raise all kinds.
            raise ConfigError(f"{example.origin}: the model's processor fails on this row: {error}") from None
        return [encoded[text] for text in prompts]

    def _cache_key(self) -> str:
        vocabulary, data = self._vocabulary, self._vocabulary.config.data
        # The first row's text shows what else a template reads, such as today's date.
        tokenizer = describe_tokenizer(self._tokenizer, self._first_prompt)
        settings = data.system_prompt, data.chat_template_kwargs, data.continue_final_message, self._turns.no_template
        limits = self._limit, vocabulary.vocab_size, sorted(vocabulary.stop_ids)
        rows = ((x.prompt, x.responses, x.tools, x.plain, x.row.get("chat_template_kwargs")) for x in self.examples)
        return cache.checksum(itertools.chain([(_CACHE_FORMAT, tokenizer, settings, limits)], rows))

    def _tokenize(self) -> array[int]:
        lengths, sizes, records = array("I"), array("I"), array("I")
        for examples in itertools.batched(self.examples, _ROWS_PER_CALL):
            rendered = [self._turns.render(example).cut(100_000 + 100 * self._limit) for example in examples]
            for example, text, sides in zip(examples, rendered, self._encoder.encode(rendered), strict=True):
                length = self._length(example, sides)
                lengths.append(max(length, self._limit + 1) if text.was_cut else length)
                record = self._record(example, sides) if lengths[-1] <= self._limit else []
                sizes.append(len(record))
                records.extend(record)
        return lengths + sizes + records

    def _length(self, example: WrittenExample, sides: Encoded) -> int:
        """The tokens of the longest sequence, with those of its pictures."""
        length = max(sum(map(len, pieces)) for side in sides for pieces in side)
        if not example.pictures:
            return length
        # The text that a processor writes before a video may join the text before it, so near the limit count.
        known, doubt = self._growth.get(example.shapes), 4 * len(example.pictures.videos)
        if known is None or abs(length + known - self._limit) < doubt:
            known = self._growth[example.shapes] = len(self.illustrated(example)[0][0]) - len(sides[0][0][0])
        return length + known

    def _record(self, example: WrittenExample, sides: Encoded) -> list[int]:
        if len(sides) == 2 and sides[0] == sides[1]:
            raise ConfigError(
                f"{example.origin}: `chosen` and `rejected` are equal once they are rendered and tokenized, "
                "so this pair prefers nothing."
            )
        record = []
        for side, sequences in enumerate(sides):
            for pieces in sequences:
                if not pieces[0]:
                    raise ConfigError(f"{example.origin}: no token comes before the response, so none predicts it.")
                ids = list(itertools.chain.from_iterable(pieces))
                check_embedded(ids, self._vocabulary.vocab_size, self._tokenizer, f"{example.origin}: this row")
                record += [side, len(pieces), *map(len, pieces), *ids]
        return record


class WrittenRows(Sequence[WrittenRow]):
    """The rows that fit, made on demand. Pictures are processed each time."""

    def __init__(self, tokenizer: _Tokenizer, numbers: array[int]) -> None:
        self._tokenizer, self._numbers, count = tokenizer, numbers, len(tokenizer.examples)
        sizes = numbers[count : 2 * count]
        self.lengths = array("I", itertools.compress(numbers, sizes))
        """The tokens of each row's longest sequence."""
        self._kept = array("I", (index for index, size in enumerate(sizes) if size))
        self._starts = array("Q", itertools.accumulate(filter(None, sizes), initial=2 * count))

    @property
    def examples(self) -> list[WrittenExample]:
        return [self._tokenizer.examples[index] for index in self._kept]

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[each] for each in at]
        example = self._tokenizer.examples[self._kept[at]]
        record = iter(self._numbers[self._starts[at] : self._starts[at + 1]])
        prompts = iter(self._tokenizer.illustrated(example)) if example.pictures else None
        sequences = []
        for side in record:
            prompt_length, *lengths = itertools.islice(record, next(record))
            prompt, media = list(itertools.islice(record, prompt_length)), None
            if prompts:
                prompt, media = next(prompts)
            mask: list[bool] = []
            for number, length in enumerate(lengths):
                mask += [number % 2 == 0] * length
            sequences.append(WrittenSequence(prompt, list(itertools.islice(record, len(mask))), mask, side, media))
        return WrittenRow(example, sequences)
