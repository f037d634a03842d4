"""The built-in reward functions. Each raises on a reference that it can't read, which leaves the sample unscored."""

import difflib
import logging
import re
import reprlib
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from rl_config import ConfigError
from rl_reward.numerals import final_number


def gsm8k(completion: str, answer: Any) -> bool:
    expected = final_number(_reference(answer))
    if expected is None or not expected.is_finite():
        raise _unreadable(answer)
    return final_number(completion) == expected


def math(completion: str, answer: Any) -> bool:
    from math_verify import parse, verify

    reference = _reference(answer).rpartition("####")[2].strip()
    # Outside delimiters, math-verify would read only the first number of bare LaTeX such as `2\sqrt{3}`.
    if reference and not re.search(r"\\boxed|(?<!\\)\$.+\$|(?<!\\)\\[(\[]", reference, re.DOTALL):
        reference = rf"\boxed{{{reference}}}"
    # math-verify reports its own time-outs as a wrong answer, so they are off and the loop's limit applies.
    expected = parse(reference, parsing_timeout=None)
    if not expected:
        raise _unreadable(answer)
    return bool(verify(expected, parse(completion, parsing_timeout=None), timeout_seconds=None))


def exact_match(completion: str, answer: Any) -> bool:
    return completion.strip() == _reference(answer)


def regex(completion: str, pattern: str, answer: Any = None) -> bool:
    compiled = re.compile(pattern)
    if "answer" not in compiled.groupindex:
        return compiled.search(completion) is not None
    captured = [(match["answer"] or "").strip() for match in compiled.finditer(completion)]
    return captured[-1:] == [_reference(answer)]


def data_source(completion: str, answer: Any, data_source: Any) -> bool:
    return grader_of(data_source)(completion, answer)


_GRADERS: dict[str, Callable[..., bool]] = {f.__name__: f for f in (gsm8k, math, exact_match, regex, data_source)}
_MATH_SOURCES = (
    "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500 math math_dapo hiyouga/geometry3k".split()
)


def grader_of(source: Any) -> Callable[[str, Any], bool]:
    """By the names in verl's data files."""
    if source == "openai/gsm8k":
        return gsm8k
    if source in _MATH_SOURCES or str(source).startswith("aime"):
        return math
    raise ValueError(
        f"there is no built-in grader for the data_source {source!r}, only for openai/gsm8k, "
        f"{', '.join(_MATH_SOURCES)} and aime*. Name your own in reward.functions, such as `file.py:compute_score`"
    )


def prepare_grader(name: str, kwargs: Mapping[str, Any]) -> Callable[..., bool]:
    """The built-in of this name, with its settings checked and its slow start behind it."""
    if name not in _GRADERS:
        nearest = difflib.get_close_matches(name, _GRADERS, n=1)
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
        raise ConfigError(
            f"There is no built-in reward `{name}`.{hint} The built-ins are {', '.join(_GRADERS)}; "
            "name your own as `file.py:function` or `package.module:function`."
        )
    if name == "regex" and "pattern" in kwargs:
        try:
            re.compile(kwargs["pattern"])
        except (re.error, TypeError) as error:
            raise ConfigError(f"Reward `regex` has a bad pattern {kwargs['pattern']!r}: {error}.") from None
    if name in ("math", "data_source"):
        # It warns that its time-outs are off.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        # Importing sympy and building the parser would otherwise be charged to the first sample.
        math(r"$\frac{x}{2}$", "0.5x")
    return _GRADERS[name]


def _reference(answer: Any) -> str:
    if isinstance(answer, float):
        number = Decimal(str(answer))
        if number.is_finite():
            return format(number, "f")
    elif answer is not None and not isinstance(answer, list | tuple | Mapping):
        return str(answer).strip()
    raise _unreadable(answer)


def _unreadable(answer: Any) -> ValueError:
    return ValueError(f"can't read the reference answer {reprlib.repr(answer)}")
