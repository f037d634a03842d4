"""Stand-ins for what a script's text doesn't tell.

Each is one private-use character inside a value, so it follows that value through variables, arrays and word splitting.
"""

import re

_FIRST_UNSET, _FIRST_UNKNOWN = 0xF0000, 0x100000
_UNSET = re.compile("[\U000f0000-\U000fffff]")
_UNKNOWN = re.compile("[\U00100000-\U0010ffff]")


def known(value: str) -> str | None:
    """The value as the shell would have it; None if a part of it is unknown."""
    return None if _UNKNOWN.search(value) else _UNSET.sub("", value)


class Gaps:
    def __init__(self) -> None:
        self._marks: dict[tuple[int, str], str] = {}
        self._meanings: dict[str, str] = {}

    def unset(self, name: str) -> str:
        """Stands for the empty text that an unset variable gives."""
        return self._mark(_FIRST_UNSET, name)

    def unknown(self, cause: str) -> str:
        """Stands for any text. `cause` goes on from "it depends on"."""
        return self._mark(_FIRST_UNKNOWN, cause)

    def unset_in(self, value: str) -> list[str]:
        return list(dict.fromkeys(self._meanings.get(mark, mark) for mark in _UNSET.findall(value)))

    def cause_in(self, value: str) -> str | None:
        found = _UNKNOWN.search(value)
        return self._meanings.get(found[0], "an unknown character") if found else None

    def shown(self, value: str) -> str:
        """The value for a message."""
        value = _UNSET.sub(lambda found: f"${{{self._meanings.get(found[0])}}}", value)
        return _UNKNOWN.sub("...", value)

    def _mark(self, first: int, meaning: str) -> str:
        mark = self._marks.setdefault((first, meaning), chr(first + min(len(self._marks), 0xFFFD)))
        self._meanings[mark] = meaning
        return mark
