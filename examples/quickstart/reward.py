"""Partial credit, so that a model which is never exactly right at first still has something to climb."""

import json
from difflib import SequenceMatcher


def score(completion, answer):
    text, order = completion.strip(), json.loads(answer)
    parts = ['{"item": ', f'"{order["item"]}"', '"quantity": ', f": {order['quantity']}}}"]
    found = sum(part in text for part in parts) / len(parts)
    likeness = SequenceMatcher(None, text, answer).ratio()
    # The model prefers JSON on several lines, and stays there unless each line less is worth something.
    compact = likeness / (1 + text.count("\n"))
    exact = text == answer
    return {"score": 0.3 * found + 0.2 * likeness + 0.3 * compact + 0.2 * exact, "exact": exact}
