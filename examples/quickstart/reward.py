"""Partial credit, so that a model which is never exactly right at first still has something to climb."""

import json
from difflib import SequenceMatcher


def score(completion, answer):
    text, order = completion.strip(), json.loads(answer)
    parts = ['{"item": ', f'"{order["item"]}"', '"quantity": ', f": {order['quantity']}}}"]
    found = sum(part in text for part in parts) / len(parts)
    likeness = SequenceMatcher(None, text, answer).ratio()
    exact = text == answer
    return {"score": 0.4 * found + 0.4 * likeness + 0.2 * exact, "exact": exact}
