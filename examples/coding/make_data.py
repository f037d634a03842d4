"""Writes train.jsonl and val.jsonl. Validation has the same kinds of task, with other names and numbers."""

import json
import random
from pathlib import Path

# The parameter, what the function returns, and the same in Python, from which the tests' values come.
TASKS = [
    ("n", "n plus {k}", lambda n, k: n + k),
    ("n", "n minus {k}", lambda n, k: n - k),
    ("n", "{k} minus n", lambda n, k: k - n),
    ("n", "n times {k}", lambda n, k: n * k),
    ("n", "n squared plus {k}", lambda n, k: n * n + k),
    ("n", "the remainder of n divided by {k}", lambda n, k: n % k),
    ("n", "the larger of n and {k}", lambda n, k: max(n, k)),
    ("n", "the smaller of n and {k}", lambda n, k: min(n, k)),
    ("n", "whether n is greater than {k}", lambda n, k: n > k),
    ("n", "whether n is divisible by {k}", lambda n, k: n % k == 0),
    ("text", "the first {k} characters of text", lambda text, k: text[:k]),
    ("text", "the last {k} characters of text", lambda text, k: text[-k:]),
    ("text", "text repeated {k} times", lambda text, k: text * k),
    ("text", "the length of text plus {k}", lambda text, k: len(text) + k),
    ("numbers", "the sum of numbers plus {k}", lambda numbers, k: sum(numbers) + k),
    ("numbers", "the first {k} items of numbers", lambda numbers, k: numbers[:k]),
    ("numbers", "how often {k} occurs in numbers", lambda numbers, k: numbers.count(k)),
    ("numbers", "whether numbers contains {k}", lambda numbers, k: k in numbers),
]
NAMES = {"train": "f g solve compute answer result calc run".split(), "val": "h task work apply".split()}
CONSTANTS = {"train": [2, 3, 5, 6, 8, 9, 11, 12], "val": [4, 7, 10]}


def arguments(parameter, k):
    """Values on both sides of k, so that no constant and no near miss passes."""
    if parameter == "n":
        return [k - 1, k, k + 1, 3 * k]
    if parameter == "text":
        return ["a", "the quick brown fox jumps"]
    return [[1], [k, 1, k], list(range(20, 40))]


def rows(split, count):
    choices = [(task, name, k) for task in TASKS for name in NAMES[split] for k in CONSTANTS[split]]
    for (parameter, wording, solution), name, k in random.Random(split).sample(choices, count):
        yield {
            "prompt": f"Write a Python function {name}({parameter}) that returns {wording.format(k=k)}.",
            "tests": [f"assert {name}({value!r}) == {solution(value, k)!r}" for value in arguments(parameter, k)],
        }


if __name__ == "__main__":
    for split, count in (("train", 200), ("val", 72)):
        lines = "".join(json.dumps(row) + "\n" for row in rows(split, count))
        Path(__file__).with_name(f"{split}.jsonl").write_text(lines)
