"""What users' files import from `verl.utils.reward_score`: verl's formats and scores, with our comparisons."""

import re
from typing import Any

from rl_config.support.thinking import split_thinking
from rl_reward import graders
from rl_reward.graders.marks import marks


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The last number after `####`; with `flexible`, the last of all."""
    mark = {"strict": "#### ", "flexible": ""}[method]
    found = re.findall(rf"{mark}(-?\d[\d,]*(?:\.\d+)?)", split_thinking(solution_str).reply)
    return found[-1].replace(",", "") if found else None


def gsm8k(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if (given := extract_solution(solution_str, method)) is None:
        return 0.0
    return score if graders.gsm8k(given, ground_truth) else format_score


def boxed(solution_str: str, ground_truth: Any) -> float:
    reply = split_thinking(solution_str).reply
    return float(graders.math(reply, ground_truth) and any(mark.kind == "box" for mark in marks(reply)))


def verified(model_output: str, ground_truth: Any, timeout_score: float = 0.0) -> float:
    """A time-out fails the sample, whatever `timeout_score` is."""
    return float(graders.math(split_thinking(model_output).reply, ground_truth))


def dapo(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    stated = re.findall(r"(?i)Answer\s*:\s*([^\n]+)", split_thinking(solution_str).reply)
    given = stated[-1] if stated else "[INVALID]"
    right = graders.math(f"<answer>{given}</answer>", ground_truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": given}


def default_compute_score(
    data_source: Any, solution_str: str, ground_truth: Any, extra_info: Any = None, *_: Any, **__: Any
) -> float | dict[str, Any]:
    if graders.grader_of(data_source) is graders.gsm8k:
        return gsm8k(solution_str, ground_truth)
    if str(data_source).startswith(("math", "aime")):
        return dapo(solution_str, ground_truth)
    return boxed(solution_str, ground_truth)


MODULES: dict[str, dict[str, Any]] = {
    "verl.utils": {},
    "verl.utils.reward_score": dict.fromkeys(
        ["default_compute_score", "_default_compute_score"], default_compute_score
    ),
    "verl.utils.reward_score.gsm8k": {"compute_score": gsm8k, "extract_solution": extract_solution},
    "verl.utils.reward_score.math": {"compute_score": boxed},
    "verl.utils.reward_score.math_reward": {"compute_score": boxed},
    "verl.utils.reward_score.math_verify": {"compute_score": verified},
    "verl.utils.reward_score.math_dapo": {"compute_score": dapo},
}
