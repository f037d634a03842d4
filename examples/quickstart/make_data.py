"""Writes train.jsonl and val.jsonl. No item of the validation orders occurs in training."""

import json
import random
from pathlib import Path

ITEMS = {
    "train": """muffins apples pencils candles towels lemons notebooks batteries spoons helmets bagels stamps pillows
        carrots mugs gloves bricks tulips cookies ropes lamps peaches folders brushes tickets onions plates socks
        magnets balloons hammers pears blankets crayons buckets donuts napkins cables chairs melons""".split(),
    "val": "oranges markers ladders bottles scarves waffles buttons baskets mirrors kites plums drums".split(),
}
NUMBERS = "two three four five six seven eight nine ten".split()
PEOPLE = "Dara Omar Lena Ravi Mei Jonas Ada Tomas".split()
STREETS = ["Oak Street", "Mill Road", "Lake Avenue", "Hill Lane"]
ORDERS = [
    "Could you ship {number} {item} to {person} at {house} {street}?",
    "Please send {number} {item} to {house} {street}.",
    "{person} would like {number} {item}, delivered to {house} {street}.",
    "I need {number} {item} for {person}.",
]


def rows(split, count, seed=0):
    rng = random.Random(f"{seed} {split}")
    for _ in range(count):
        item, quantity = rng.choice(ITEMS[split]), rng.randint(2, 10)
        address = {"person": rng.choice(PEOPLE), "house": rng.randint(1, 40), "street": rng.choice(STREETS)}
        order = rng.choice(ORDERS).format(number=NUMBERS[quantity - 2], item=item, **address)
        yield {"prompt": order, "answer": json.dumps({"item": item, "quantity": quantity})}


if __name__ == "__main__":
    for split, count in (("train", 400), ("val", 50)):
        lines = "".join(json.dumps(row) + "\n" for row in rows(split, count))
        Path(__file__).with_name(f"{split}.jsonl").write_text(lines)
