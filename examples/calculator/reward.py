"""Partial credit for a call that works, so that trying the tool pays before the answers are right."""

import re


def score(completion, answer, messages):
    question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    results = [message["content"] for message in messages[question:] if message["role"] == "tool"]
    called = any(not result.startswith("Error") for result in results)
    exact = re.findall(r"-?\d+", completion)[-1:] == [answer]
    return {"score": 0.3 * called + 0.3 * (answer in results) + 0.4 * exact, "exact": exact}
