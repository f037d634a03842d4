"""Partial credit for a call that works, so that trying the tool pays before the answers are right."""

import re


def score(completion, answer, messages):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    called = any(not result.startswith("Error") for result in results)
    exact = re.findall(r"-?\d+", completion)[-1:] == [answer]
    return {"score": 0.3 * called + 0.3 * (answer in results) + 0.4 * exact, "exact": exact}
