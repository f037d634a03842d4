"""From a sample to a reward model's own token ids, and from its output to a score."""

import itertools
import math
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from rl_config import ConfigError, ModelConfig, RewardModelConfig, renaming
from rl_config.support.thinking import open_marker, split_thinking
from rl_controller.models import load_info, load_tokenizer, opened, opening_ids
from rl_reward.judges import Judge
from rl_reward.models.loading import classifier_skeleton
from rl_reward.records import Sample, Score, asked, replied, shown, text_of
from rl_reward.results import read_one

_TRIAL = Sample(prompt="a", completion="b")


class _Reader:
    def __init__(self, model: ModelConfig, config: RewardModelConfig, *limits: Any) -> None:
        self._tokenizer: Any = load_tokenizer(model)
        limits += (config.options.get("max_model_len"),)
        self._limit = min((size for size in limits if isinstance(size, int) and size > 0), default=sys.maxsize)
        self._opening = opening_ids(self._tokenizer)

    def _encode(self, messages: list[dict[str, Any]], plain: str, *, closed: bool) -> list[int] | Score:
        """The ids, which have the model's opening exactly once; or why there are none."""
        tokenizer = self._tokenizer
        try:
            if tokenizer.chat_template:
                messages = [message | {"content": text_of(message)} for message in messages]
                plain = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=not closed)
            ids = tokenizer(plain, add_special_tokens=closed and not tokenizer.chat_template, verbose=False).input_ids
        except Exception as error:  # A template is a program, and may raise anything.
            return Score(None, error=f"can't read the text through its template and tokenizer: {error}")
        return opened(ids, self._opening) or Score(None, error="makes no tokens of the text")


class ClassifierReader(_Reader):
    def __init__(self, config: RewardModelConfig, key: str) -> None:
        model = ModelConfig(path=config.path, trust_remote_code=config.trust_remote_code)
        with renaming(f"{key}.path"):
            module = classifier_skeleton(model)
            text = module.config.get_text_config()
            positions = getattr(text, "max_position_embeddings", None)
            # RoBERTa's kin start counting positions after the padding id.
            table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
            if positions and (padding := getattr(table, "padding_idx", None)) is not None:
                positions -= padding + 1
            super().__init__(model, config, positions)
        self._limit = min(self._limit, int(self._tokenizer.model_max_length))
        self._label = _label(config, key, [name for _, name in sorted(module.config.id2label.items())])
        self._exclusive = module.config.problem_type in (None, "single_label_classification")
        # transformers reads a decoder's score at the last token that isn't padding, and vLLM at the very last.
        self._skipped = getattr(text, "pad_token_id", None) if hasattr(module, "score") else None
        if isinstance(trial := self._ids(_TRIAL), Score):
            raise ConfigError(f"{key}.path: {config.path} {trial.error}.")

    async def score(self, sample: Sample, classify: Callable[[list[int]], Awaitable[list[float]]]) -> Score:
        if isinstance(ids := self._ids(sample), Score):
            return ids
        excess = max(len(ids) - self._limit, 0)
        del ids[len(self._opening) : len(self._opening) + excess]
        others = list(await classify(ids))
        value = others.pop(self._label)
        if others and self._exclusive:
            value -= max(others) + math.log(sum(math.exp(logit - max(others)) for logit in others))
        return replace(read_one({"score": value, "overlong": excess > 0}), failed=False)

    def _ids(self, sample: Sample) -> list[int] | Score:
        given = shown(sample)
        prompt = given if isinstance(given, str) else "".join(f"{text_of(message)}\n" for message in given)
        ids = self._encode(asked(sample) + replied(sample), prompt + sample.completion, closed=True)
        while isinstance(ids, list) and len(ids) > 1 and ids[-1] == self._skipped:
            ids.pop()
        return ids


class JudgeReader(_Reader):
    def __init__(self, config: RewardModelConfig, key: str) -> None:
        model = ModelConfig(path=config.path, trust_remote_code=config.trust_remote_code)
        with renaming(f"{key}.path"):
            info = load_info(model)
            super().__init__(model, config, info.context_length)
        if any(name.endswith("Classification") for name in info.config.architectures or ()):
            raise ConfigError(f"{key}.path: {config.path} is a classifier, which can't write. Remove {key}.judge.")
        self._judge, self._stop_ids = Judge(config.judge), info.stop_ids | {self._tokenizer.eos_token_id}
        if isinstance(trial := self._ids(config.judge.prompt or ""), Score):
            raise ConfigError(f"{key}.judge.prompt: {config.path} {trial.error}.")

    async def score(self, sample: Sample, generate: Callable[[list[int], int], Awaitable[list[int]]]) -> Score:
        question = self._judge.question(sample)
        if isinstance(ids := self._ids(question) if isinstance(question, str) else question, Score):
            return ids
        reply = await generate(ids, min(self._judge.config.max_new_tokens, self._limit - len(ids)))
        said = list(itertools.takewhile(lambda id: id not in self._stop_ids, reply))
        # Some templates open the model's thinking themselves, and its markers may be special tokens.
        text = split_thinking(open_marker(self._tokenizer.decode(ids[-8:])) + self._tokenizer.decode(said)).reply
        for token in self._tokenizer.all_special_tokens:
            text = text.replace(token, "")
        return replace(self._judge.verdict(text, cut=len(said) == len(reply)), metrics={"overlong": 0.0})

    def _ids(self, question: str) -> list[int] | Score:
        ids = self._encode([{"role": "user", "content": question}], question, closed=False)
        if isinstance(ids, list) and len(ids) >= self._limit:
            return Score(
                None, {"overlong": 1.0}, f"reads at most {self._limit} tokens, and the question has {len(ids)}"
            )
        return ids


def _label(config: RewardModelConfig, key: str, names: list[str]) -> int:
    label, folded = config.label, [str(name).casefold() for name in names]
    if label is None and len(names) == 1:
        return 0
    if isinstance(label, int) and 0 <= label < len(names):
        return label
    if isinstance(label, str) and folded.count(label.casefold()) == 1:
        return folded.index(label.casefold())
    problem = f"{key}.label is required" if label is None else f"{key}.label={label} doesn't name one label"
    listed = ", ".join(f"{index}: {name}" for index, name in enumerate(names[:20]))
    raise ConfigError(f"{problem}: {config.path} has {len(names)} ({listed}). Give the index or name of the good one.")
