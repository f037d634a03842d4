"""The reward: a number for each sample, higher for better. The model learns from differences within a group."""

import json
from difflib import SequenceMatcher


def score(completion: str, answer: str) -> dict[str, float]:
    """Takes any of `prompt`, `completion`, `answer`, `messages`, `row` or a column of the data, by name.

    Returns a number, None for "can't tell", or a dict with `score`, whose other keys become metrics.
    """
    text, order = completion.strip(), json.loads(answer)
    # Partial credit gives a model that is never exactly right at first something to climb.
    parts = ['{"item": ', f'"{order["item"]}"', '"quantity": ', f": {order['quantity']}}}"]
    found = sum(part in text for part in parts) / len(parts)
    likeness = SequenceMatcher(None, text, answer).ratio()
    # The model prefers JSON on several lines, and stays there unless each line less is worth something.
    compact = likeness / (1 + text.count("\n"))
    exact = text == answer
    return {"score": 0.3 * found + 0.2 * likeness + 0.3 * compact + 0.2 * exact, "exact": exact}
