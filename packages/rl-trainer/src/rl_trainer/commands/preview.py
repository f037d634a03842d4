"""`rl preview`."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from rl_config import Config, is_offline, load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.data import Example
from rl_trainer.data.pools import pools_of
from rl_trainer.data.rendering import load_prompts
from rl_trainer.data.task import require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.data.written import WrittenRow, WrittenSequence, read_written, tokenize_written
from rl_trainer.run import display
from rl_trainer.run.files import json_line


def preview(config_file: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Show training rows as the model will see them.

    It shows the first three, or the first of each source; with --json, every row that is kept.
    For SFT and DPO it marks the trained tokens.
    """
    config = load_config(config_file, overrides or [])
    if is_offline(config):
        _preview_written(config, json)
    else:
        _preview_prompts(config, json)


def _preview_prompts(config: Config, json: bool) -> None:
    prompts = load_prompts(config)
    if json:
        for prompt in prompts:
            row = {"prompt": prompt.prompt, "answer": prompt.example.answer, "text": prompt.text}
            row |= _source_of(prompt.example)
            sys.stdout.write(json_line({**row, "tokens": len(prompt.ids)}))
        return
    for prompt in (prompts[index] for index in _shown(prompts.examples)):
        display.show(f"--- {_title(prompt.example)}: {len(prompt.ids)} tokens\n{prompt.text}")
        if prompt.example.answer is None:
            display.show(
                "--- no answer. A reward can read any column; to see one here and in reports, set data.answer_key.\n"
            )
        else:
            display.show(f"--- answer: {display.excerpt(repr(prompt.example.answer))}\n")
    lengths = [len(prompt.ids) for prompt in prompts]
    display.show(f"{len(prompts)} prompts of {min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average.")
    _show_sources(config, prompts.examples)


def _preview_written(config: Config, json: bool) -> None:
    require_model(config)
    examples = read_written(config, "train")
    vocabulary = Vocabulary.load(config)
    rows = tokenize_written(vocabulary, examples, "train")
    if json:
        for row in rows:
            sequences = [_described(row, sequence, vocabulary.tokenizer) for sequence in row.sequences]
            sys.stdout.write(
                json_line({"origin": row.example.origin, **_source_of(row.example), "sequences": sequences})
            )
        return
    for row in (rows[index] for index in _shown(rows.examples)):
        for sequence in row.sequences:
            side = f", {_side(row, sequence)}" if _side(row, sequence) else ""
            pieces = _pieces(sequence, vocabulary.tokenizer)
            text = "".join(f"⟦{piece}⟧" if trained else piece for piece, trained in pieces)
            counts = f"{len(sequence)} tokens, {sum(sequence.loss_mask)} trained"
            display.show(f"--- {_title(row.example)}{side}: {counts}\n{text}\n")
        if len(row.sequences) > len(row.example.responses):
            display.show("--- The template rewrites earlier turns, so this row has several sequences.\n")
    lengths = rows.lengths
    display.show(
        f"{len(rows)} rows of {min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average. "
        "What is between ⟦ and ⟧ is trained."
    )
    _show_sources(config, rows.examples)


def _shown(examples: Sequence[Example]) -> list[int]:
    """The indices of the first row of each named source; with a single one or none, of the first three."""
    firsts: dict[str | None, int] = {}
    for index, example in enumerate(examples):
        firsts.setdefault(example.source_name, index)
    return list(firsts.values()) if len(firsts) > 1 else list(range(min(3, len(examples))))


def _title(example: Example) -> str:
    return f"{example.source_name}: {example.origin}" if example.source_name else example.origin


def _source_of(example: Example) -> dict[str, str]:
    return {"source": example.source} if example.source else {}


def _show_sources(config: Config, examples: Sequence[Example]) -> None:
    """Each named source's share, and how often the run will go through it."""
    shares = {pool.name: float(pool.share) for pool in pools_of(config, examples)}
    drawn = config.trainer.steps * config.trainer.prompts_per_step
    for name, rows in Counter(example.source_name for example in examples if example.source_name).items():
        share = shares.get(name, rows / len(examples))
        display.show(f"{name}: {rows} rows, {share:.1%} of the draws, {share * drawn / rows:.3g} epochs in the run.")


def _side(row: WrittenRow, sequence: WrittenSequence) -> str | None:
    return ("chosen", "rejected")[sequence.side] if len(row.example.responses) == 2 else None


def _pieces(sequence: WrittenSequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """The text of each run of tokens, and whether it is trained. It is decoded from the ids that the model gets."""
    ids, end, shown = sequence.prompt_ids + sequence.response_ids, 0, ""
    for trained, run in itertools.groupby([False] * len(sequence.prompt_ids) + sequence.loss_mask):
        end += len(list(run))
        # Some tokenizers drop the space with which a text begins, so each run is decoded with all before it.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        yield text[len(shown) :], trained
        shown = text


def _described(row: WrittenRow, sequence: WrittenSequence, tokenizer: Any) -> dict[str, Any]:
    pieces = list(_pieces(sequence, tokenizer))
    return {
        **({"side": side} if (side := _side(row, sequence)) else {}),
        "text": "".join(piece for piece, _ in pieces),
        "trained": [piece for piece, trained in pieces if trained],
        "tokens": len(sequence),
        "trained_tokens": sum(sequence.loss_mask),
    }
