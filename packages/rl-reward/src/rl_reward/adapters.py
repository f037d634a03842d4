"""The calling conventions of TRL, verl and slime, and how a signature tells which one a function follows."""

import argparse
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from rl_config import ConfigError
from rl_config.support.thinking import open_marker
from rl_reward.conventions import FURTHER, Arguments, BuiltIn, Convention, Logged, Occasion, further
from rl_reward.pickling import Environments
from rl_reward.protocol import failure
from rl_reward.records import Sample, Score, asked, parts_of, replied, shown
from rl_reward.results import read_one
from rl_reward.sources import Source


class Trl(Convention):
    provided = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments")
    scope = "batch"

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        batch = samples.values()
        columns = filter(self.takes, sorted(occasion.columns - {"prompt", "completion"}))
        offered: Arguments = {name: [parts_of(s)[name] for s in batch] for name in self.named & {*FURTHER[:3]}}
        offered |= {name: [sample.row.get(name) for sample in batch] for name in columns}
        if "answer" in occasion.columns:
            offered["answer"] = [sample.row.get("answer", sample.answer) for sample in batch]
        as_text = [(sample, isinstance(sample.prompt, str) and not occasion.as_messages) for sample in batch]
        offered |= {
            "prompts": [shown(sample) if text else asked(sample) for sample, text in as_text],
            "completions": [sample.completion if text else _typed_turns(sample) for sample, text in as_text],
            "completion_ids": [list(sample.completion_ids) for sample in batch if self.takes("completion_ids")],
            "trainer_state": SimpleNamespace(
                global_step=occasion.step, max_steps=occasion.total_steps, epoch=occasion.epoch
            ),
        }
        environments = [sample.environment for sample in batch]
        if "environments" in self.required or (self.takes("environments") and any(e is not None for e in environments)):
            offered["environments"] = Environments(environments)
        return self.taken(offered)

    def call(self, function: Callable[..., Any], arguments: Arguments, kwargs: Arguments, logged: Logged) -> Any:
        loggers = {
            "log_metric": lambda name, value: logged.setdefault(name, []).append(value),
            "log_extra": lambda column, values: None,
        }
        return function(**(arguments | self.taken(loggers) | kwargs))

    def read_value(self, value: Any, kwargs: Arguments) -> Score:
        return read_one(value, may_abstain=True)


def _typed_turns(sample: Sample) -> list[dict[str, Any]]:
    results = iter(sample.tool_results)
    return [m | {"content": next(results, m["content"])} if m["role"] == "tool" else m for m in replied(sample)]


def _response(sample: Sample) -> str:
    """As verl and slime decode it: with tool calls and results, and without what the prompt wrote of it."""
    return sample.transcript or sample.completion.removeprefix(open_marker(sample.text or ""))


class Verl(Convention):
    provided: ClassVar[tuple[str, ...]] = ("data_source", "solution_str", "ground_truth", "extra_info")

    def row_needs(self) -> frozenset[str]:
        return super().row_needs() | ({"answer"} if self.provided[2] in self.required else set())

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        columns = sorted(
            self.named - {*self.provided} & {*FURTHER, *(name for s in samples.values() for name in s.row)}
        )
        rows = []
        for sample in samples.values():
            positional = (sample.row.get("data_source"), _response(sample), sample.answer)
            named = (further(sample, c) if c in FURTHER and c not in sample.row else sample.row.get(c) for c in columns)
            rows.append((*positional, _extra_info(sample), *named))
        values = rows[0] if self.scope == "sample" else map(list, zip(*rows, strict=True))
        return self.taken(dict(zip([*self.provided, *columns], values, strict=True)))

    def read_value(self, value: Any, kwargs: Arguments) -> Score:
        return read_one(value if isinstance(value, Mapping) else {"score": value, "acc": value})


class VerlBatch(Verl):
    provided = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    scope = "batch"


class VerlScorer(Verl):
    """One of the functions that verl's own `compute_score` calls: the text by any name, and then `ground_truth`."""

    def row_needs(self) -> frozenset[str]:
        return super().row_needs() - {self.first}

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        (sample,) = samples.values()
        return super().arguments(samples, occasion) | {self.first: _response(sample)}


def _extra_info(sample: Sample) -> Any:
    if not isinstance(info := sample.row.get("extra_info") or {}, Mapping):
        return info
    # verl counts the prompt, each reply, and each round of tool results.
    turns = 1 + len(list(itertools.groupby(message["role"] == "assistant" for message in replied(sample))))
    tools = {"tool_rewards": list(sample.tool_rewards)} if turns > 2 or sample.tool_rewards else {}
    return {"rollout_reward_scores": {}, **info, **tools, "num_turns": turns}


class Slime(Convention):
    provided = ()

    def reads_answer(self) -> bool:
        return True

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        return {"samples": [_slime_fields(index, sample) for index, sample in samples.items()]}

    def call(self, function: Callable[..., Any], arguments: Arguments, kwargs: Arguments, logged: Logged) -> Any:
        # The class that the function itself would import: slime's if it is installed, and else our stand-in.
        kind = importlib.import_module("slime.utils.types").Sample
        samples = [kind(**fields | {"status": kind.Status[fields["status"]]}) for fields in arguments["samples"]]
        args = argparse.Namespace(**{"reward_key": None} | kwargs)
        return function(args, samples[0] if self.scope == "sample" else samples)

    def read_value(self, value: Any, kwargs: Arguments) -> Score:
        if not isinstance(value, Mapping):
            return read_one(value)
        if (key := kwargs.get("reward_key") or "score") not in value:
            return failure(f"returned a dict without `{key}`. Set `reward_key` in its kwargs to one of {[*value]}")
        return read_one({**value, "score": value[key]})


class SlimeGroup(Slime):
    scope = "group"


def _slime_fields(index: int, sample: Sample) -> Arguments:
    return {
        "prompt": sample.text or sample.prompt,
        "response": _response(sample),
        "label": sample.answer,
        "metadata": sample.row.get("metadata") or {},
        "tokens": list(sample.completion_ids),
        "response_length": len(sample.completion_ids),
        "index": index,
        "group_index": sample.group,
        "status": "TRUNCATED" if sample.truncated else "COMPLETED",
    }


def recognise(function: Callable[..., Any], source: Source) -> Convention:
    """Choose the convention by the function's signature, and check that the function takes its `kwargs`."""
    label, kwargs = source.label, source.kwargs
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Reward `{label}` has no readable signature: {error}.") from None
    bound = frozenset(kwargs)
    while isinstance(function, functools.partial):
        bound, function = bound.union(function.keywords), function.func
    is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kind = BuiltIn if source.is_built_in else _kind(positional, named)
    if issubclass(kind, Slime):
        return kind(named=frozenset(), required=frozenset(), bound=bound, takes_any=False, is_async=is_async)
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ConfigError(f"Reward `{label}` takes `{p.name}` by position only, but arguments are given by name.")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := sorted(kwargs.keys() - named)):
        raise ConfigError(
            f"Reward `{label}` doesn't take `{unknown[0]}`, which its kwargs set. "
            f"Its parameters are: {', '.join(named) or 'none'}."
        )
    required = frozenset(name for name, p in named.items() if p.default is p.empty) - bound
    first = next(iter(positional), "")
    return kind(
        named=frozenset(named), first=first, required=required, bound=bound, takes_any=takes_any, is_async=is_async
    )


def _kind(positional: list[str], named: Mapping[str, Any]) -> type[Convention]:
    if "completion" in named:
        return Convention
    if "solution_str" in named:
        return Verl
    if "solution_strs" in named:
        return VerlBatch
    # Both conventions have `completion_ids`.
    if named.keys() & Trl.provided and ("completions" in named or not named.keys() & {"reply", "thinking"}):
        return Trl
    if positional[1:2] == ["ground_truth"] and positional[0] not in (*Convention.provided, *FURTHER):
        return VerlScorer
    if len(positional) > 1 and positional[0].strip("_") in ("args", ""):
        return SlimeGroup if "samples" in positional[1] else Slime
    return Convention
