"""Checks the data against what the rewards need of it, before any model loads."""

import logging
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rl_config import ConfigError
from rl_config.checks import placeholders
from rl_config.support.terminal import printable
from rl_reward.adapters import Verl
from rl_reward.conventions import Convention
from rl_reward.coverage import Coverage
from rl_reward.graders import compares_answers, has_one_reading
from rl_reward.graders.code_tests import UnreadableTests, read_tests
from rl_reward.graders.gym import GymGrader, task_of
from rl_reward.judges import Judge
from rl_reward.records import Sample
from rl_reward.sources import Source

log = logging.getLogger(__name__)

_ROWS_SHOWN = 5
_UNREADABLE_REFERENCES = (
    "Reward `%s` can't read the reference answer of %d of %d rows, or could read it in two ways. It "
    "rewards no other answer there, and leaves samples unscored. Mend them, or set data.answer_key:\n  %s"
)
_UNUSABLE_TESTS = "Reward `%s` can't use the `tests` of %d of %d rows, and leaves their samples unscored:\n  %s"


@dataclass(frozen=True)
class Requirements:
    """Functions and judges are given by their place in `names`."""

    names: Sequence[str]
    sources: Sequence[Source]
    conventions: Mapping[int, Convention]
    judges: Mapping[int, Judge]
    coverage: Coverage

    def check(self, samples: Iterable[tuple[str, Sample]]) -> set[str]:
        """Returns the data's columns."""
        of_each, of_some = self._needs()
        graders = [(index, source) for index, source in enumerate(self.sources) if source.is_built_in]
        gyms = {index: GymGrader(source.config) for index, source in graders if source.label == "data_source"}
        # By source: its columns, and where it begins.
        columns_of, first_of, count = defaultdict[str | None, set[str]](set), dict[str | None, str](), 0
        unreadable: dict[int, list[str]] = defaultdict(list)
        for origin, sample in samples:
            first_of.setdefault(sample.source, origin)
            columns, count = columns_of[sample.source], count + 1
            columns.update(sample.row)
            if sample.answer is not None:
                columns.add("answer")
            for index, name in of_each:
                if not self.coverage.scores(index, sample.source):
                    continue
                if sample.answer is None if name == "answer" else name not in sample.row:
                    raise self._lacking(index, name, f"the row at {origin} has none", sample.row)
            for index, source in graders:
                if not self.coverage.scores(index, sample.source):
                    continue
                if source.label == "code":
                    if problem := _problem_of_tests(source, sample):
                        unreadable[index].append(f"{origin}: {problem}")
                elif index in gyms and task_of(sample.row.get("data_source")):
                    _check_gym_row(gyms[index], origin, sample)
                elif not _reads_reference(source, origin, sample):
                    unreadable[index].append(f"{origin}: {reprlib.repr(sample.answer)}")

        def columns_for(index: int) -> set[str]:
            return {name for key, names in columns_of.items() if self.coverage.scores(index, key) for name in names}

        for index, name in of_some:
            firsts = [origin for key, origin in first_of.items() if self.coverage.scores(index, key)]
            if firsts and name not in columns_for(index):
                raise self._lacking(index, name, f"no row has one, from {firsts[0]} on", columns_for(index))
        for index, judge in self.judges.items():
            if "reply" in columns_for(index) and "completion" not in placeholders(judge.config):
                raise ConfigError(
                    f"Reward `{self.names[index]}` wouldn't see what it judges, because {{reply}} in judge.prompt is "
                    "the data's column of that name. Use {completion}, or rename the column."
                )
        for index, rows in unreadable.items():
            message = _UNUSABLE_TESTS if self.sources[index].label == "code" else _UNREADABLE_REFERENCES
            log.warning(message, self.names[index], len(rows), count, printable("\n  ".join(rows[:_ROWS_SHOWN])))
        return set[str]().union(*columns_of.values())

    def _needs(self) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
        """What each row must have, and what some row must."""
        of_each = [(index, name) for index, judge in self.judges.items() for name in judge.needs]
        of_some: list[tuple[int, str]] = []
        for index, convention in self.conventions.items():
            for name in sorted(convention.row_needs()):
                # verl's signature has `ground_truth` even for rows that have none.
                optional = convention.scope == "batch" or (isinstance(convention, Verl) and name == "answer")
                (of_some if optional else of_each).append((index, name))
        return of_each, of_some

    def _lacking(self, index: int, parameter: str, where: str, columns: Iterable[str]) -> ConfigError:
        if parameter == "answer":
            advice = "If one of them is the answer, set data.answer_key."
        elif index in self.judges:
            advice = f"If judge.prompt is to show {{{parameter}}} as it is, write {{{{{parameter}}}}}."
        else:
            provided = ", ".join([*self.conventions[index].provided, "thinking", "reply", "truncated"])
            advice = f"A parameter must be a column, be set in the function's kwargs, or be one of: {provided}."
        return ConfigError(
            f"Reward `{self.names[index]}` requires `{parameter}`, but {where}. "
            f"The columns are: {', '.join(sorted(map(str, columns))) or 'none'}. {advice}"
        )


def _check_gym_row(grader: GymGrader, origin: str, sample: Sample) -> None:
    try:
        grader.check(sample.row)
    except ValueError as error:
        raise ConfigError(f"{origin}: {str(error).rstrip('.')}.") from None


def _problem_of_tests(grader: Source, sample: Sample) -> str | None:
    try:
        read_tests({**sample.row, **grader.kwargs}["tests"])
    except UnreadableTests as error:
        return error.problem
    return None


def _reads_reference(grader: Source, origin: str, sample: Sample) -> bool:
    settings = {**sample.row, "answer": sample.answer, **grader.kwargs}
    try:
        return not compares_answers(grader.label, settings) or has_one_reading(
            grader.label, settings["answer"], settings
        )
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}.") from None
