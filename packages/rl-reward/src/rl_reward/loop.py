"""The reward loop: score samples with every source, as they arrive."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol, Self

from rl_config import ConfigError, RewardConfig
from rl_config.host import usable_cpus
from rl_config.reward_checks import check_reward
from rl_reward.adapters import Verl
from rl_reward.conventions import Convention, Occasion
from rl_reward.graders import grader_of
from rl_reward.judges import Judge
from rl_reward.pool import Pool
from rl_reward.protocol import Outcome
from rl_reward.records import Sample, Score
from rl_reward.results import Combiner
from rl_reward.sources import Source
from rl_reward.tasks import together

type RewardFunction = Callable[..., Any]


class Models(Protocol):
    """What the loop needs of `rl_reward.models.RewardModelManager`."""

    def is_shared(self, index: int) -> bool: ...

    async def score(self, index: int, samples: Sequence[Sample]) -> list[Score]: ...


class RewardLoop:
    """Scores with the functions of `config`, `functions` (each alone or with its weight), its models and its services.

    Construction starts the workers and loads the functions there. It raises `ConfigError` if one doesn't load, or if
    there is no source and one is `required`.
    """

    def __init__(
        self,
        config: RewardConfig,
        functions: Sequence[RewardFunction | tuple[RewardFunction, float]] = (),
        *,
        required: bool = True,
    ) -> None:
        check_reward(config)
        given = [entry if isinstance(entry, tuple) else (entry, 1.0) for entry in functions]
        self._sources = [Source.named(entry.name, entry.kwargs) for entry in config.functions]
        self._sources += [Source.of(function) for function, _ in given]
        names = [source.label.rpartition(":")[2] for source in self._sources]
        weights = [entry.weight for entry in config.functions] + [weight for _, weight in given]
        self._first_model, self._first_service = len(names), len(names) + len(config.models)
        self._judges: dict[int, Judge] = {}
        for kind, entries in (("model", config.models), ("service", config.services)):
            for entry in entries:
                if entry.judge.prompt:
                    self._judges[len(names)] = Judge(entry.judge)
                names.append("judge" if entry.judge.prompt else kind)
                weights.append(entry.weight)
        if required and not names:
            raise ConfigError("There is no reward. Set reward.functions to a built-in or to `file.py:function`.")
        names = _distinct([*names, "episode"])
        self.names = names[:-1]
        self._combiner = Combiner(names, [float(weight) for weight in weights])
        self._known_columns: set[str] = set()
        self._models: Models | None = None
        self._conventions: dict[int, Convention] = {}
        self._services: dict[int, Callable[[Sample], Awaitable[Score]]] = {}
        with ExitStack() as started:
            for index, settings in enumerate(config.services):
                from rl_reward.services import Service  # httpx is slow to import.

                service = Service(settings, f"reward.services.{index}", config.timeout_seconds)
                started.callback(service.close)
                self._services[self._first_service + index] = service.score
            if self._sources:
                self._pool = Pool(self._sources, config.workers or min(8, usable_cpus()), config.timeout_seconds)
                started.callback(self._pool.close)
                self._conventions = dict(enumerate(self._pool.conventions))
            self._close = weakref.finalize(self, started.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A `score` that is still waiting for them raises RuntimeError."""
        self._close()

    @property
    def group_rewards(self) -> list[str]:
        """The names of the functions that compare the samples of a prompt, and so need several."""
        return [self.names[index] for index, convention in self._conventions.items() if convention.scope == "group"]

    def attach(self, manager: Models) -> None:
        """Give the loop what serves `config.models`, or replace it."""
        self._models = manager

    def check(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Raise `ConfigError` if a source requires what the data lacks. Takes every row, with where it came from."""
        of_each = [(index, name) for index, judge in self._judges.items() for name in judge.needs]
        of_some: list[tuple[int, str]] = []
        for index, convention in self._conventions.items():
            for name in sorted(convention.row_needs()):
                # verl's signature has `ground_truth` even for rows that have none.
                optional = convention.scope == "batch" or (isinstance(convention, Verl) and name == "answer")
                (of_some if optional else of_each).append((index, name))
        choosers = [source.kwargs for source in self._sources if source.label == "data_source" and not source.pickled]
        first = None
        for origin, sample in samples:
            first = first or origin
            self._known_columns.update(sample.row)
            if sample.answer is not None:
                self._known_columns.add("answer")
            for index, name in of_each:
                if sample.answer is None if name == "answer" else name not in sample.row:
                    raise self._lacking(index, name, f"the row at {origin} has none", sample.row)
            try:
                for kwargs in choosers:
                    grader_of(kwargs.get("data_source", sample.row.get("data_source")))
            except ValueError as error:
                raise ConfigError(f"{origin}: {error}.") from None
        for index, name in of_some:
            if first and name not in self._known_columns:
                raise self._lacking(index, name, f"no row has one, from {first} on", self._known_columns)

    async def score(
        self, samples: Sequence[Sample | Awaitable[Sample]], *, step: int = 0, total_steps: int = 0, epoch: float = 0.0
    ) -> list[Score]:
        """A score for each sample, in order. Per-sample sources start on a sample as soon as it arrives."""
        models = range(self._first_model, self._first_service)
        shared = [index for index in models if self._manager().is_shared(index - self._first_model)]
        batched = [index for index, convention in self._conventions.items() if convention.scope != "sample"]
        at_once = [index for index in range(len(self.names)) if index not in (*shared, *batched)]
        scores = [[Score(None)] * len(samples) for _ in self.names]

        async def run(indices: Iterable[int], places: Iterable[int], occasion: Occasion) -> None:
            live = {place: sample for place in places if (sample := await arrivals[place]).error is None}
            for index in indices if live else ():
                for place, score in (await self._score(index, live, occasion)).items():
                    scores[index][place] = score

        places, occasion = range(len(samples)), Occasion(step, total_steps, epoch)
        arrivals = [asyncio.create_task(_arrival(item)) for item in samples]
        await together(
            *arrivals,
            *(run([index], [place], occasion) for place in places for index in at_once),
            *(run([index], places, occasion) for index in batched),
            # One after another, since they have the same devices.
            run(shared, places, occasion),
        )
        return self._combiner.combine([arrival.result() for arrival in arrivals], scores)

    async def _score(self, index: int, samples: Mapping[int, Sample], occasion: Occasion) -> dict[int, Score]:
        if index in self._services:
            return {place: await self._services[index](sample) for place, sample in samples.items()}
        if index not in self._conventions:
            scores = await self._manager().score(index - self._first_model, list(samples.values()))
            return dict(zip(samples, scores, strict=True))
        convention, groups = self._conventions[index], _groups(samples)
        if convention.scope == "batch":
            columns = self._known_columns.union(*(sample.row for sample in samples.values()))
            if any(sample.answer is not None for sample in samples.values()):
                columns.add("answer")
            occasion = replace(occasion, columns=columns)

        async def call(part: Mapping[int, Sample]) -> Outcome:
            return await self._pool.call(index, convention.arguments(part, occasion), len(part))

        if convention.scope != "group":
            outcome = await call(samples)
            if not isinstance(outcome, str) or len(groups) == 1:
                return _spread(outcome, samples)
        outcomes = zip(await together(*map(call, groups)), groups, strict=True)
        return {place: score for outcome, group in outcomes for place, score in _spread(outcome, group).items()}

    def _manager(self) -> Models:
        if self._models is None:
            raise RuntimeError("Nothing serves reward.models. Call attach() with a RewardModelManager first.")
        return self._models

    def _lacking(self, index: int, parameter: str, where: str, columns: Iterable[str]) -> ConfigError:
        if parameter == "answer":
            advice = "If one of them is the answer, set data.answer_key."
        elif index in self._judges:
            advice = f"If judge.prompt is to show {{{parameter}}} as it is, write {{{{{parameter}}}}}."
        else:
            provided = ", ".join(self._conventions[index].provided)
            advice = f"A parameter must be a column, be set in the function's kwargs, or be one of: {provided}."
        return ConfigError(
            f"Reward `{self.names[index]}` requires `{parameter}`, but {where}. "
            f"The columns are: {', '.join(sorted(map(str, columns))) or 'none'}. {advice}"
        )


async def _arrival(item: Sample | Awaitable[Sample]) -> Sample:
    return item if isinstance(item, Sample) else await item


def _distinct(names: Iterable[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        candidate, copies = name, 1
        while candidate in result:
            copies += 1
            candidate = f"{name}_{copies}"
        result.append(candidate)
    return result


def _groups(samples: Mapping[int, Sample]) -> list[dict[int, Sample]]:
    groups: dict[object, dict[int, Sample]] = {}
    for place, sample in samples.items():
        groups.setdefault(object() if sample.group is None else sample.group, {})[place] = sample
    return list(groups.values())


def _spread(outcome: Outcome, places: Iterable[int]) -> dict[int, Score]:
    if isinstance(outcome, str):
        return dict.fromkeys(places, Score(None, error=outcome))
    return dict(zip(places, outcome, strict=True))
