"""Writes train.jsonl and val.jsonl, which share no pair of numbers."""

import json
import random
from pathlib import Path

from tools import calc

QUESTIONS = [
    ("What is {0} times {1}?", "*"),
    ("Find the product of {0} and {1}.", "*"),
    ("Find the sum of {0} and {1}.", "+"),
    ("Add {0} and {1}.", "+"),
    ("Find the difference of {0} and {1}.", "-"),
    ("Subtract {1} from {0}.", "-"),
]


def worked(a, b):
    call = {"type": "function", "function": {"name": "calc", "arguments": {"expr": f"{a} * {b}"}}}
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": str(a * b)},
    ]


def row(index, a, b):
    question, sign = QUESTIONS[index % len(QUESTIONS)]
    # After one worked example, this model all but never calls the tool. After two, it does now and then.
    prompt = [*worked(38, 52), *worked(407, 19), {"role": "user", "content": question.format(a, b)}]
    return {"prompt": prompt, "answer": str(calc(f"{a} {sign} {b}"))}


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [row(index, a, rng.randint(101, 999)) for index, a in enumerate(rng.sample(range(1000, 10000), 132))]
    for split, part in (("train", rows[:96]), ("val", rows[96:])):
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in part))
