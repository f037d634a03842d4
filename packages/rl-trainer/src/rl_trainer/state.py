"""What a checkpoint can hold of a loop's or a curriculum's own state."""

_PLAIN = (str, int, float, type(None))


def state_fault(value: object, place: str) -> str | None:
    """Why `value` would come back from JSON as something else, and so make a resumed run differ."""
    if type(value) is dict:
        for key, item in value.items():
            if not isinstance(key, str):
                return f"{place} has the key {key!r}, but a checkpoint holds only text keys. Use str({key!r})."
            if not isinstance(item, _PLAIN) and (fault := state_fault(item, f"{place}[{key!r}]")):
                return fault
    elif type(value) is list:
        for index, item in enumerate(value):
            if not isinstance(item, _PLAIN) and (fault := state_fault(item, f"{place}[{index}]")):
                return fault
    elif not isinstance(value, _PLAIN):
        return (
            f"{place} is a {type(value).__name__}, but a checkpoint holds only plain dicts, lists, texts, numbers and "
            "None. Convert it, as with `list(...)` or `.tolist()`."
        )
    return None
