"""Each public function in this file is a tool."""

import operator
import re

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calc(expr: str):
    """Does arithmetic."""
    if not (parts := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expr)):
        raise ValueError("write it like 12 * 34")
    return _OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))
