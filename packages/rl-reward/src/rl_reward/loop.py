"""The reward loop: score samples with every source, as they arrive."""

import asyncio
import re
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from rl_config import ConfigError, RewardConfig
from rl_config.checks import check_reward
from rl_config.support.host import usable_cpus
from rl_config.support.redaction import is_credential, remember
from rl_reward.adapters import Trl
from rl_reward.conventions import Convention, Occasion
from rl_reward.coverage import Coverage
from rl_reward.judges import Judge
from rl_reward.passing import full_marks, pass_sources
from rl_reward.pool import Pool
from rl_reward.protocol import Outcome
from rl_reward.records import Sample, Score
from rl_reward.requirements import Requirements
from rl_reward.results import Combiner
from rl_reward.served import Replicas, Served
from rl_reward.sources import Source
from rl_reward.tasks import Crew, together

if TYPE_CHECKING:
    from rl_reward.models.manager import RewardModels

type RewardFunction = Callable[..., Any]

_MANY_SAMPLES, _WAVE_SECONDS = 2048, 0.1
# What `completion[0]["content"]` and `completion[0].get("content")` raise for a text.
_EXPECTED_MESSAGES = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")
_MESSAGES_ADVICE = "If it is written for messages and the prompts are text, set reward.as_messages=true."


class RewardLoop:
    """Scores with the functions of `config`, `functions` (each alone or with its weight), its models and its services.

    Construction starts the workers and loads the functions there, and reads the models' files but not their weights.
    It raises `ConfigError` if one doesn't load, or if there is no source and one is `required`. With `episodes`,
    agents or environments reward themselves, and a sample that no one rewards doesn't score 0.
    """

    def __init__(
        self,
        config: RewardConfig,
        functions: Sequence[RewardFunction | tuple[RewardFunction, float]] = (),
        *,
        required: bool = True,
        episodes: bool = False,
    ) -> None:
        check_reward(config)
        for name, value in (item for function in config.functions for item in function.kwargs.items()):
            if isinstance(value, str) and is_credential(name, value):
                remember(value)
        given = [entry if isinstance(entry, tuple) else (entry, 1.0) for entry in functions]
        self._sources = [Source.named(entry.name, entry.kwargs, config) for entry in config.functions]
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
        lists = [entry.sources for entry in config.functions] + [[] for _ in given]
        lists += [entry.sources for entry in config.models] + [entry.sources for entry in config.services]
        self._coverage = coverage = Coverage(lists)
        if required and not names:
            raise ConfigError("There is no reward. Set reward.functions to a built-in or to `file.py:function`.")
        names = _distinct([*names, "episode"])
        self.names = names[:-1]
        self._as_messages = config.as_messages
        self._known_columns: set[str] = set()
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
            if config.models:
                self._models = _reward_models(config)
                started.callback(self._models.close)
            graders = pass_sources(config, names, weights, self._sources, self._conventions, self._judges, coverage)
            best = full_marks(len(names), range(self._first_model, self._first_service), self._judges)
            self._combiner = Combiner(names, list(map(float, weights)), graders, best, coverage, episodes=episodes)
            self._requirements = Requirements(self.names, self._sources, self._conventions, self._judges, coverage)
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

    @property
    def id_readers(self) -> list[str]:
        """The names of the functions that ask for `completion_ids`."""
        return [self.names[index] for index, convention in self._conventions.items() if convention.reads_ids()]

    @property
    def reads_environments(self) -> bool:
        """Whether a function takes `environments`, so that a sample needs a copy of its episode's."""
        return any(isinstance(each, Trl) and each.takes("environments") for each in self._conventions.values())

    def check(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Raise `ConfigError` if a source requires what the data lacks, and warn of unreadable references.

        It takes every row, with where it came from.
        """
        self._known_columns |= self._requirements.check(samples)

    async def score(
        self,
        samples: Sequence[Sample | Awaitable[Sample]],
        *,
        step: int = 0,
        total_steps: int = 0,
        epoch: float = 0.0,
        replicas: Replicas | None = None,
    ) -> list[Score]:
        """A score for each sample, in order. Per-sample sources start on a sample as soon as it arrives.

        `replicas` serve `config.models`. Without them, the first call loads the models in this process.
        """
        served: dict[int, Served] = {}
        for index in range(self._first_model, self._first_service):
            served[index] = (replicas or self._models.local)(index - self._first_model)
        shared = [index for index, model in served.items() if model.shared]
        batched = [index for index, convention in self._conventions.items() if convention.scope != "sample"]
        at_once = [index for index in range(len(self.names)) if index not in (*shared, *batched)]
        scores = [[Score(None)] * len(samples) for _ in self.names]
        places, occasion = range(len(samples)), Occasion(step, total_steps, epoch)
        crew, arrived, wave = Crew(), dict[int, Sample](), list[int]()

        async def run(indices: Iterable[int], places: Iterable[int]) -> None:
            live = {place: sample for place in places if (sample := arrived[place]).error is None}
            for index in indices:
                if covered := {p: sample for p, sample in live.items() if self._coverage.scores(index, sample.source)}:
                    for place, score in (await self._score(index, covered, occasion, served)).items():
                        scores[index][place] = score

        async def arrive(place: int, item: Sample | Awaitable[Sample]) -> None:
            arrived[place] = item if isinstance(item, Sample) else await item
            if not wave:
                crew.start(start_wave())
            wave.append(place)

        async def start_wave() -> None:
            """Samples that arrive close together are scored together, which costs less for each."""
            if len(samples) >= _MANY_SAMPLES and len(arrived) < len(samples):
                await asyncio.sleep(_WAVE_SECONDS)
            for index in at_once:
                crew.start(run([index], wave.copy()))
            wave.clear()
            if len(arrived) == len(samples):
                for index in batched:
                    crew.start(run([index], places))
                # One after another, since they have the same devices.
                crew.start(run(shared, places))

        for place, item in enumerate(samples):
            crew.start(arrive(place, item))
        await crew.wait()
        return self._combiner.combine([arrived[place] for place in places], scores)

    async def _score(
        self, index: int, samples: Mapping[int, Sample], occasion: Occasion, served: Mapping[int, Served]
    ) -> dict[int, Score]:
        if index in self._services:
            return dict(zip(samples, await together(*map(self._services[index], samples.values())), strict=True))
        if index in served:
            scores = await self._models.score(index - self._first_model, served[index], list(samples.values()))
            return dict(zip(samples, scores, strict=True))
        convention = self._conventions[index]
        if convention.scope == "sample":
            calls = (convention.arguments({place: sample}, occasion) for place, sample in samples.items())
            outcomes = zip(samples, await self._pool.call(index, calls), strict=True)
            return {place: outcome if isinstance(outcome, Score) else outcome[0] for place, outcome in outcomes}
        groups = _groups(samples)
        if convention.scope == "batch":
            columns = self._known_columns.union(*(sample.row for sample in samples.values()))
            if any(sample.answer is not None for sample in samples.values()):
                columns.add("answer")
            occasion = replace(occasion, columns=columns, as_messages=self._as_messages)

        async def call(part: Mapping[int, Sample]) -> Outcome:
            (outcome,) = await self._pool.call(index, [convention.arguments(part, occasion)], len(part))
            if isinstance(outcome, Score) and isinstance(convention, Trl) and not self._as_messages:
                got_text = any(isinstance(sample.prompt, str) for sample in part.values())
                if got_text and _EXPECTED_MESSAGES.search(outcome.error or ""):
                    return replace(outcome, error=f"{outcome.error}\n{_MESSAGES_ADVICE}")
            return outcome

        async def in_group(group: dict[int, Sample], outcome: Outcome | None = None) -> dict[int, Score]:
            """If the call fails, find the samples that make it fail, and score the others together."""
            outcome = outcome or await call(group)
            if isinstance(outcome, list) or not outcome.failed or len(group) == 1:
                return _spread(outcome, group)
            alone = dict(zip(group, await together(*(call({place: group[place]}) for place in group)), strict=True))
            lost = {place: result for place, result in alone.items() if isinstance(result, Score)}
            if not lost or len(lost) == len(group):
                return _spread(outcome, group)
            rest = {place: sample for place, sample in group.items() if place not in lost}
            return lost | _spread(await call(rest), rest)

        if convention.scope == "batch":
            outcome = await call(samples)
            if isinstance(outcome, list):
                return _spread(outcome, samples)
            if len(groups) == 1:
                return await in_group(groups[0], outcome)
        return {
            place: score for of_group in await together(*map(in_group, groups)) for place, score in of_group.items()
        }


def _reward_models(config: RewardConfig) -> "RewardModels":
    if not (find_spec("rl_controller") and find_spec("transformers")):
        raise ConfigError("reward.models needs torch and transformers. Install rl-reward[model].")
    from rl_reward.models.manager import RewardModels

    return RewardModels(config)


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
    if isinstance(outcome, Score):
        return dict.fromkeys(places, outcome)
    return dict(zip(places, outcome, strict=True))
