"""`rl chat`. Replies go to stdout, and everything else to stderr."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rl_config import ConfigError
from rl_config.support.terminal import printable
from rl_trainer.commands.chat.settings import ChatSettings, chat_settings
from rl_trainer.commands.common import Overrides
from rl_trainer.run.display import excerpt, say
from rl_trainer.run.files import json_line

if TYPE_CHECKING:
    from rl_trainer.commands.chat.conversation import Conversation

_NEW_CHAT = "/new"


def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_RUN", help="A run folder, a checkpoint, a model folder or a hub id.")
    ],
    overrides: Overrides = None,
    json: Annotated[bool, typer.Option("--json", help="Print each reply as one line of JSON.")] = False,
) -> None:
    """Talk to a model, with the template, system prompt and stops of its run.

    Each line of stdin is a message, and the line /new starts a new chat. Replies are greedy unless you add
    rollout.temperature=0.7, say.
    """
    settings = chat_settings(model, overrides or [])
    say(f"Loading {settings.config.model.path}.")

    from rl_trainer.commands.chat.conversation import Conversation

    conversation = Conversation(settings.config)
    _introduce(settings, conversation)
    for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    if sys.stdin.isatty():
        _talk(conversation, json)
    else:
        for number, line in enumerate(sys.stdin, 1):
            _answer(conversation, line, f"stdin, line {number}", json)


def _introduce(settings: ChatSettings, conversation: Conversation) -> None:
    config = settings.config
    if settings.run:
        say(f"The settings are those of {settings.run}.")
    if config.data.system_prompt:
        say(f"System prompt: {excerpt(config.data.system_prompt)}")
    temperature = config.trainer.eval_temperature
    manner = f"sampled at temperature {temperature}" if temperature else "greedy"
    say(f"Replies are {manner}, and have at most {config.rollout.max_new_tokens} tokens.")
    if not conversation.has_template:
        say("There is no chat template, so the model continues each line as plain text, and remembers none.")
    if settings.episode_keys:
        say(
            f"The run had {' and '.join(settings.episode_keys)}. A chat offers no tools and runs none of your code, "
            "so the model may answer differently. For whole episodes, use `rl eval`."
        )


def _talk(conversation: Conversation, json: bool) -> None:
    """At a terminal, a mistake or a Ctrl-C ends only that reply."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing and a history.
    say(f"{_NEW_CHAT} starts a new chat, Ctrl-C stops a reply, and Ctrl-D quits.")
    for number in itertools.count(1):
        try:
            line = _read_line()
        except EOFError:
            say("")
            return
        try:
            _answer(conversation, line, f"Message {number}", json)
        except ConfigError as error:
            say(f"error: {error}")
        except KeyboardInterrupt:
            say("\nStopped. The model won't see that exchange.")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _answer(conversation: Conversation, line: str, origin: str, json: bool) -> None:
    text = line.removeprefix("\ufeff").rstrip("\r\n")
    if text.strip() == _NEW_CHAT:
        conversation.clear()
        return
    if not text.strip():
        return
    screen = _Screen()
    reply = conversation.say(text, origin, screen.show if sys.stdout.isatty() and not json else None)
    if json:
        fields = ("completion", "thinking", "reply", "truncated")
        print(json_line({name: getattr(reply, name) for name in fields}), end="", flush=True)
    else:
        screen.show(reply.completion)
        print(flush=True)
    if count := reply.forgotten_turns:
        oldest = "1 oldest exchange" if count == 1 else f"{count} oldest exchanges"
        say(f"The chat is too long for {conversation.context_length} tokens. The model was not shown its {oldest}.")
    if reply.truncated:
        say("The reply was cut at rollout.max_new_tokens, or at the end of the model's context.")


class _Screen:
    """Prints a text that grows, each part once, with no character that a terminal would act on."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, text: str) -> None:
        # A tokenizer may respell the end of a text once more follows. What is printed can't be taken back.
        kept = len(os.path.commonprefix([self._shown, text]))  # noqa: RUF071
        if kept < len(text):
            print(printable(text[kept:]), end="", flush=True)
            self._shown = text
