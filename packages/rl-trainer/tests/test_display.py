import logging
import sys

import pytest

from rl_config.support.terminal import printable
from rl_trainer.run import display
from rl_trainer.run.progress import Progress

HOSTILE = "a\x1b[2J\x1b]0;title\x07\x9b31m\rb\u202e\ud800"


def test_text_keeps_its_lines_and_letters_and_loses_what_a_terminal_acts_on():
    assert printable("Łódka\t日本 👩‍👩‍👧\r\nx") == "Łódka\t日本 👩‍👩‍👧\nx"
    assert printable(HOSTILE) == r"a\u001b[2J\u001b]0;title\u0007\u009b31m\u000db\u202e\ud800"


def test_messages_logs_and_tracebacks_hold_no_escape_code(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    log = logging.Logger("without a handler")

    def command():
        with display.printable_errors():
            display.say(HOSTILE)
            display.show(HOSTILE)
            log.warning("%s", HOSTILE)
            raise ValueError(HOSTILE)

    with pytest.raises(ValueError, match="title") as raised:
        command()
    sys.excepthook(raised.type, raised.value, raised.tb)
    printed = "".join(capsys.readouterr())
    assert printed.count(printable(HOSTILE)) == 4
    assert printed.replace("\n", "").isprintable()


def test_the_progress_line_counts_only_what_went_wrong(capsys):
    fine = {"reward/mean": 0.5, "response/length": 3, "time/step": 1, "reward/failed": 0, "reward/unscored": 0}
    with Progress(2, 0) as progress:
        progress.stepped(1, fine)
        progress.stepped(2, fine | {"reward/failed": 3, "reward/unscored": 2, "rollout/tool_errors": 5})
        progress.validated(2, {"val/reward": 0.25, "val/scored": 9, "val/failed": 1234, "val/unscored": 0}, [])
    first, second, third = capsys.readouterr().err.splitlines()
    assert "length 3  1.0 s/step" in first
    assert "failed 3  unscored 2  tool errors 5  " in second
    assert third == "validation at step 2: val/reward 0.25  val/failed 1234"
