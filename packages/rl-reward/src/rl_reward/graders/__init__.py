"""The built-in rewards. Each reads only the reply, and raises `UnreadableReference` if the row is at fault."""

import difflib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rl_config import ConfigError, RewardConfig
from rl_config.support.reasoning_gym import ENTRY_COLUMN
from rl_config.support.thinking import has_marker
from rl_reward.graders.formulas import answers, has_two_readings, reference_formula
from rl_reward.graders.gym import GymGrader, task_of
from rl_reward.graders.numerals import final_number, reference_number
from rl_reward.graders.programs import CodeGrader
from rl_reward.graders.references import UnreadableReference, references


def gsm8k(reply: str, answer: Any, truncated: bool = False) -> bool:
    expected = _numbers(answer)
    return final_number(reply, cut=truncated) in expected


def math(reply: str, answer: Any, truncated: bool = False) -> bool:
    expected = [reference_formula(reference) for reference in references(answer)]
    return any(answers(reply, formula, cut=truncated) for formula in expected)


def exact_match(
    reply: str, answer: Any, truncated: bool = False, is_one_token: bool = False, stops: Sequence[str] = ()
) -> bool:
    # A stop string may close the answer, as `</answer>` does, or begin what follows it, as `Question:` does.
    readings = [reply, *(reply.rpartition(stop)[0] for stop in map(str.rstrip, stops) if stop and stop in reply)]
    expected = references(answer)
    # A cut-off `12` may be the start of `125`. A run that allows one token takes that token for the answer.
    return any(reading.strip() in expected for reading in readings) and (is_one_token or not truncated)


def regex(reply: str, pattern: str, answer: Any = None, completion: str = "", truncated: bool = False) -> bool:
    compiled = re.compile(pattern)
    # A pattern for the format of the thinking has to see it.
    text = completion if has_marker(pattern.replace("\\", "")) else reply
    if "answer" not in compiled.groupindex:
        return compiled.search(text) is not None
    expected, matches = references(answer), list(compiled.finditer(text))
    if not matches or matches[-1]["answer"] is None:
        return False
    in_reply = bool(reply) and matches[-1].end("answer") > text.rfind(reply)
    may_go_on = truncated and matches[-1].end("answer") == len(text)
    return in_reply and not may_go_on and matches[-1]["answer"].strip() in expected


class DataSourceGrader:
    """Grades each row as its `data_source` asks."""

    def __init__(self, config: RewardConfig) -> None:
        self._gym = GymGrader(config)

    def __call__(
        self, reply: str, answer: Any, data_source: Any, truncated: bool = False, reasoning_gym: Any = None
    ) -> float:
        if task_of(data_source):
            return self._gym(reply, {"data_source": data_source, ENTRY_COLUMN: reasoning_gym}, truncated)
        return grader_of(data_source)(reply, answer, truncated)


_GRADERS: dict[str, Callable[..., bool]] = {f.__name__: f for f in (gsm8k, math, exact_match, regex)}
_NAMES = [*_GRADERS, "code", "data_source"]
_MATH_SOURCES = (
    "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500 math math_dapo hiyouga/geometry3k".split()
)


def grader_of(source: Any) -> Callable[[str, Any, bool], bool]:
    """By the names in verl's data files."""
    if source == "openai/gsm8k":
        return gsm8k
    if source in _MATH_SOURCES or str(source).startswith("aime"):
        return math
    raise ValueError(
        f"there is no built-in grader for the data_source {source!r}, only for openai/gsm8k, "
        f"{', '.join(_MATH_SOURCES)}, aime* and reasoning-gym's tasks. "
        "Name your own in reward.functions, such as `file.py:compute_score`"
    )


def compares_answers(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether a built-in reads the reference, given its kwargs and the row. Otherwise it checks a format."""
    return name != "regex" or "(?P<answer>" in str(settings.get("pattern"))


def has_one_reading(name: str, answer: Any, settings: Mapping[str, Any]) -> bool:
    """Whether a built-in reads this reference, and in only one way. It is quick, and imports no parser."""
    grader = grader_of(settings.get("data_source")) if name == "data_source" else _GRADERS[name]
    try:
        if grader is math:
            return not any(has_two_readings(reference_formula(reference)) for reference in references(answer))
        return bool(_numbers(answer) if grader is gsm8k else references(answer))
    except UnreadableReference:
        return False


def prepare_grader(name: str, kwargs: Mapping[str, Any], config: RewardConfig) -> Callable[..., Any]:
    """The built-in of this name, with its settings checked and its slow start behind it."""
    if name not in _NAMES:
        nearest = difflib.get_close_matches(name, _NAMES, n=1)
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
        raise ConfigError(
            f"There is no built-in reward `{name}`.{hint} The built-ins are {', '.join(_NAMES)}; "
            "name your own as `file.py:function` or `package.module:function`."
        )
    if name == "code":
        return CodeGrader(config)
    if name == "regex" and "pattern" in kwargs:
        try:
            re.compile(kwargs["pattern"])
        except (re.error, TypeError) as error:
            raise ConfigError(f"Reward `regex` has a bad pattern {kwargs['pattern']!r}: {error}.") from None
    if name in ("math", "data_source"):
        # Importing sympy and building the parser would otherwise be charged to the first sample.
        math(r"$\frac{x}{2}$", "0.5x")
    return DataSourceGrader(config) if name == "data_source" else _GRADERS[name]


def _numbers(answer: Any) -> list[Decimal]:
    numbers = [number for number in map(reference_number, references(answer)) if number is not None]
    if not numbers:
        raise UnreadableReference(answer)
    return numbers


# It warns that its time-outs are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)
