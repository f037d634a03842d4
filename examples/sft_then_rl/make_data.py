"""Writes the example's data: orders, and the line that a warehouse wants for each, such as `5 x muffins`.

The demonstrations are flawed, as real ones often are: most of them spell the number out. SFT learns their format with
that flaw, and RL or DPO then removes it. No item of the validation orders occurs in training.
"""

import json
import random
from pathlib import Path

ITEMS = {
    "train": """muffins apples pencils candles towels lemons notebooks batteries spoons helmets bagels stamps pillows
        carrots mugs gloves bricks tulips cookies ropes lamps peaches folders brushes tickets onions plates""".split(),
    "val": "oranges markers ladders bottles scarves waffles buttons baskets".split(),
}
NUMBERS = dict(enumerate("two three four five six seven eight nine".split(), 2))
PEOPLE = "Dara Omar Lena Ravi Mei Jonas".split()
ORDERS = ["Send {number} {item} to {person}.", "{person} would like {number} {item}.", "I need {number} {item} today."]


def orders(name, split, count):
    """Each order with the right line, the flawed line, and a draw between 0 and 1."""
    rng = random.Random(name)
    for _ in range(count):
        item, quantity = rng.choice(ITEMS[split]), rng.choice(list(NUMBERS))
        order = rng.choice(ORDERS).format(number=NUMBERS[quantity], item=item, person=rng.choice(PEOPLE))
        yield order, f"{quantity} x {item}", f"{NUMBERS[quantity]} x {item}", rng.random()


def demonstrations(name, split, count):
    for order, right, flawed, draw in orders(name, split, count):
        reply = flawed if draw < 0.7 else right
        yield {"messages": [{"role": "user", "content": order}, {"role": "assistant", "content": reply}]}


def problems(name, split, count):
    return ({"prompt": order, "answer": right} for order, right, _, _ in orders(name, split, count))


def pairs(name, split, count):
    for order, right, flawed, _ in orders(name, split, count):
        yield {"prompt": order, "chosen": right, "rejected": flawed}


def files():
    """The rows of each file, by its name."""
    return {
        f"{rows.__name__}-{split}.jsonl": list(rows(f"{rows.__name__} {split}", split, count))
        for rows in (demonstrations, problems, pairs)
        for split, count in (("train", 96), ("val", 16))
    }


if __name__ == "__main__":
    for name, rows in files().items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
