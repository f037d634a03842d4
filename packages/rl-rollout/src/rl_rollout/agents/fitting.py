"""Cuts an observation to what fits in the rest of its trajectory."""

from collections.abc import Callable

from rl_rollout.environments.results import cut
from rl_rollout.template import Messages

# Far more than a token of any real text has, so a host can cut by characters what could never fit.
_CHARACTERS_PER_TOKEN = 32
# How much the record keeps of a text that the model never saw.
_UNSEEN_CHARACTERS = 1000


def most_characters(tokens: int) -> int:
    return max(tokens * _CHARACTERS_PER_TOKEN, _UNSEEN_CHARACTERS)


def fitted(messages: Messages, encode: Callable[[Messages], list[int]], room: int) -> tuple[Messages, list[int]]:
    """The messages as the model gets them, and their ids.

    If they leave no room for a turn, their texts are cut to take half of it, and the model has the other half. If even
    that is too little, the ids are too many, and the episode ends.
    """
    ids = encode(messages)
    if len(ids) < room:
        return messages, ids
    frame, wanted = len(encode(shortened(messages, 0))), room // 2
    if frame >= wanted:
        return unseen(messages), ids
    characters, shown = max(len(message["content"]) for message in messages), messages
    while len(ids) > wanted:
        characters = characters * (wanted - frame) // (len(ids) - frame)
        shown = shortened(messages, characters)
        ids = encode(shown)
    return shown, ids


def unseen(messages: Messages) -> Messages:
    """What the record keeps of messages for which there was no room."""
    return shortened(messages, _UNSEEN_CHARACTERS)


def shortened(messages: Messages, characters: int) -> Messages:
    return [
        message | {"content": cut(message["content"], characters)} if isinstance(message["content"], str) else message
        for message in messages
    ]
