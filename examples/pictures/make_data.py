"""Draws the pictures, and writes train.parquet and val.parquet beside this file. No picture is in both."""

import io
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

COLORS = {"red": (220, 20, 20), "green": (20, 140, 20), "blue": (20, 20, 220), "yellow": (240, 230, 20)}


def rows(split, count):
    rng = random.Random(split)
    for index in range(count):
        name = list(COLORS)[index % len(COLORS)]
        # Training squares have even sides, and validation squares odd ones.
        side = 2 * rng.randint(20, 29) + (split == "val")
        left, top = rng.randint(0, 64 - side), rng.randint(0, 64 - side)
        image, shade = Image.new("RGB", (64, 64), "white"), tuple(x + rng.randint(-15, 15) for x in COLORS[name])
        ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), fill=shade)
        image.save(file := io.BytesIO(), "PNG")
        yield {"prompt": "<image>Name the color of the square.", "images": [{"bytes": file.getvalue()}], "answer": name}


if __name__ == "__main__":
    for split, count in ("train", 64), ("val", 24):
        table = pyarrow.Table.from_pylist(list(rows(split, count)))
        pyarrow.parquet.write_table(table, Path(__file__).with_name(f"{split}.parquet"))
