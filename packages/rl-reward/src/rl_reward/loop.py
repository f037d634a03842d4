"""The reward loop: score samples with every function, as they arrive."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Self

from rl_config import ConfigError, RewardConfig
from rl_config.host import usable_cpus
from rl_reward.conventions import Native, Trl
from rl_reward.pool import Pool
from rl_reward.protocol import Outcome
from rl_reward.records import Sample, Score
from rl_reward.results import Combiner
from rl_reward.sources import Source

type RewardFunction = Callable[..., Any]


class RewardLoop:
    """Runs the functions of `config`, and then `functions` (each alone or with its weight), in worker processes.

    Construction starts the workers and loads the functions there. It raises `ConfigError` if one doesn't load.
    """

    def __init__(
        self, config: RewardConfig, functions: Sequence[RewardFunction | tuple[RewardFunction, float]] = ()
    ) -> None:
        given = [entry if isinstance(entry, tuple) else (entry, 1.0) for entry in functions]
        sources = [Source(entry.name, dict(entry.kwargs)) for entry in config.functions]
        sources += [Source.of(function) for function, _ in given]
        if not sources:
            raise ConfigError("There is no reward. Set reward.functions to a built-in or to `file.py:function`.")
        weights = [entry.weight for entry in config.functions] + [weight for _, weight in given]
        self.names = _distinct(source.label.rpartition(":")[2] for source in sources)
        self._combiner = Combiner(tuple(self.names), [float(weight) for weight in weights])
        self._known_columns: set[str] = set()
        self._pool = Pool(sources, config.workers or min(8, usable_cpus()), config.timeout_seconds)
        self._close = weakref.finalize(self, self._pool.close)
        self._native = {i: c for i, c in enumerate(self._pool.conventions) if isinstance(c, Native)}
        self._whole_batch = {i: c for i, c in enumerate(self._pool.conventions) if isinstance(c, Trl)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A `score` that is still waiting for them raises RuntimeError."""
        self._close()

    def check(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Raise `ConfigError` if a function requires what the data lacks. Takes every row, with where it came from."""
        needs = [(index, name) for index, native in self._native.items() for name in sorted(native.row_needs())]
        first = None
        for origin, sample in samples:
            first = first or origin
            self._known_columns.update(sample.row)
            if sample.answer is not None:
                self._known_columns.add("answer")
            for index, name in needs:
                if sample.answer is None if name == "answer" else name not in sample.row:
                    raise self._lacking(index, name, f"the row at {origin} has none", sample.row)
        for index, convention in self._whole_batch.items():
            if first and (missing := convention.row_needs() - self._known_columns):
                raise self._lacking(index, min(missing), f"no row has one, from {first} on", self._known_columns)

    async def score(
        self, samples: Sequence[Sample | Awaitable[Sample]], *, step: int = 0, total_steps: int = 0
    ) -> list[Score]:
        """A score for each sample, in order. Per-sample functions start on a sample as soon as it arrives."""
        calls: dict[tuple[int, int], asyncio.Future[Outcome]] = {}

        async def arrive(position: int, item: Sample | Awaitable[Sample]) -> Sample:
            sample = item if isinstance(item, Sample) else await item
            for index, native in self._native.items():
                calls[index, position] = asyncio.wrap_future(self._pool.submit(index, native.arguments(sample), 1))
            return sample

        arrivals = [asyncio.create_task(arrive(position, item)) for position, item in enumerate(samples)]
        batches: dict[int, asyncio.Task[list[Score]]] = {}
        try:
            arrived = await asyncio.gather(*arrivals)
            if not arrived:
                return []
            for index in self._whole_batch:
                batches[index] = asyncio.create_task(self._score_batch(index, arrived, step, total_steps))
            scores = {index: await batch for index, batch in batches.items()}
            for index in self._native:
                scores[index] = [_spread(await calls[index, position], 1)[0] for position in range(len(arrived))]
        except BaseException:
            started: list[asyncio.Future[Any]] = [*arrivals, *batches.values(), *calls.values()]
            for future in started:
                future.cancel()
            await asyncio.gather(*started, return_exceptions=True)
            raise
        return self._combiner.combine([scores[index] for index in sorted(scores)])

    async def _score_batch(self, index: int, samples: Sequence[Sample], step: int, total_steps: int) -> list[Score]:
        columns = self._known_columns.union(*(sample.row for sample in samples))
        if any(sample.answer is not None for sample in samples):
            columns.add("answer")

        async def call(positions: Sequence[int]) -> Outcome:
            arguments = self._whole_batch[index].arguments([samples[i] for i in positions], columns, step, total_steps)
            return await asyncio.wrap_future(self._pool.submit(index, arguments, len(positions)))

        outcome = await call(range(len(samples)))
        groups = _groups(samples)
        if not isinstance(outcome, str) or len(groups) == 1:
            return _spread(outcome, len(samples))
        scores: dict[int, Score] = {}
        for group, retried in zip(groups, await asyncio.gather(*map(call, groups)), strict=True):
            scores.update(zip(group, _spread(retried, len(group)), strict=True))
        return [scores[position] for position in range(len(samples))]

    def _lacking(self, index: int, parameter: str, where: str, columns: Iterable[str]) -> ConfigError:
        if parameter == "answer":
            advice = "If one of them is the answer, set data.answer_key."
        else:
            provided = ", ".join(self._pool.conventions[index].provided)
            advice = f"A parameter must be a column, be set in the function's kwargs, or be one of: {provided}."
        return ConfigError(
            f"Reward `{self.names[index]}` requires `{parameter}`, but {where}. "
            f"The columns are: {', '.join(sorted(map(str, columns))) or 'none'}. {advice}"
        )


def _distinct(names: Iterable[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        candidate, copies = name, 1
        while candidate in result:
            copies += 1
            candidate = f"{name}_{copies}"
        result.append(candidate)
    return result


def _groups(samples: Sequence[Sample]) -> list[list[int]]:
    positions: dict[object, list[int]] = {}
    for position, sample in enumerate(samples):
        positions.setdefault(object() if sample.group is None else sample.group, []).append(position)
    return list(positions.values())


def _spread(outcome: Outcome, samples: int) -> list[Score]:
    return [Score(None, error=outcome)] * samples if isinstance(outcome, str) else outcome
