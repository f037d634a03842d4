import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from rl_trainer.run.files import json_line

HOSTILE = '</script><img src=x onerror="document.body.remove()"><!--<script> a\u2028b /*RUNS*/ \\1 $& é'
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}


@pytest.fixture
def project(tmp_path):
    return tmp_path


def write_run(folder, metrics, samples):
    (folder / "samples").mkdir(parents=True)
    (folder / "run.json").write_text("{}")
    (folder / "metrics.jsonl").write_text("".join(map(json_line, metrics)))
    for step, records in samples.items():
        (folder / "samples" / f"step-{step:06d}.jsonl").write_text("".join(map(json_line, records)))


def embedded(page):
    return json.loads(re.search(r'id="runs">(.*?)</script>', page.read_text(), re.DOTALL)[1])


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.setdefault(self.tags[-1] if self.tags else None, []).append(text)


@pytest.fixture
def page(rl, project):
    """Of a killed run with hostile text, and one that has only begun."""
    metrics = [{"step": 1, "reward/mean": 0.25, "actor/kl": None, HOSTILE: 1}, {"step": 2, "reward/mean": 0.5}]
    turns = [CALL, {"role": "tool", "content": HOSTILE}, {"role": "assistant", "content": "lone \ud800"}]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": " is?"}]}]
    records = [
        {"group": 0, "prompt": prompt, "completion": HOSTILE, "reward": None, "error": "<b>broke</b>"},
        {"group": 0, "prompt": prompt, "completion": "", "reward": -1, "messages": turns, "metrics": {HOSTILE: None}},
    ]
    write_run(project / "a" / "run", metrics, {1: records})
    (project / "a" / "run" / "config.yaml").write_text(json.dumps({"model": {"path": "<i>model</i>"}}))
    with (project / "a" / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward/me')
    (project / "b" / "run").mkdir(parents=True)
    (project / "b" / "run" / "run.json").write_text("{}")
    (project / "a" / "run" / "warnings.jsonl").write_text(json_line({"step": 1, "level": "warning", "message": "<i>!"}))
    status, out, _ = rl("report", "a/run", "b/run")
    assert (status, out.splitlines()[-1]) == (0, str(project / "report.html"))
    assert [re.split("  +", line) for line in out.splitlines()[:3]] == [
        ["run", "step", "model.path", "reward/mean", "val/reward", "best", "notes"],
        ["a/run", "2", "<i>model</i>", "0.25 -> 0.5", "-", "-", "1 warning"],
        ["b/run", "0", "-", "-", "-", "-", "-"],
    ]
    return project / "report.html"


def test_unfinished_runs_are_reported_and_their_text_adds_no_markup(page):
    killed, begun = embedded(page)
    assert (killed["name"], killed["step"], begun["name"], begun["curves"]) == ("a/run", 2, "b/run", {})
    assert killed["curves"] == {"reward/mean": [[1, 0.25], [2, 0.5]], HOSTILE: [[1, 1]]}
    assert [sample["turns"] for sample in killed["batches"][0]["groups"][0]["samples"]] == [
        [["call", 'add({"a": 1})'], ["tool", HOSTILE], ["assistant", "lone \ufffd"]],
        [["assistant", HOSTILE]],
    ]
    tags = Parsed(page.read_text()).tags
    assert (tags.count("script"), "img" in tags) == (2, False)
    assert re.findall(r"https?://[^\"]*", page.read_text()) == ["http://www.w3.org/2000/svg"]


def test_a_browser_draws_the_curves_and_shows_the_text_as_text(page, project):
    assert shutil.which("chromium"), "This test needs Chromium and bubblewrap: run .ci/programs."
    # Whatever its flags, Chromium probes an outside address, so it gets a network of its own with only loopback.
    offline = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={project}/c"]
    drawn = Parsed(subprocess.check_output([*offline, *command, page.as_uri()], timeout=120).decode(errors="replace"))
    assert (drawn.tags.count("svg"), "img" in drawn.tags, "i" in drawn.tags) == (2, False, False)
    assert "0.25 → 0.5" in drawn.texts["b"]
    assert drawn.texts["pre"].count(HOSTILE) == 2
    assert {"<i>!", "[image] is?", 'add({"a": 1})', "<b>broke</b>", "lone \ufffd"} <= set(drawn.texts["pre"])


def test_a_long_run_gives_a_small_page_that_keeps_its_ends_and_spikes(rl, project):
    metrics = [{"step": step, "reward/mean": step, "actor/grad_norm": 99 if step == 777 else 1} for step in range(5001)]
    metrics[0] |= {f"val/source{number}/reward": 1 for number in range(500)}
    turns = [{"role": "tool", "content": "x" * 300}] * 40
    group = [{"group": 0, "prompt": "p" * 9000, "reward": reward, "messages": turns} for reward in range(40)]
    write_run(project / "run", metrics, dict.fromkeys(range(1, 21), group))
    assert rl("report", "run")[0] == 0
    assert (project / "run" / "report.html").stat().st_size < 1e6
    (run,) = embedded(project / "run" / "report.html")
    rewards, norms = run["curves"]["reward/mean"], run["curves"]["actor/grad_norm"]
    assert (rewards[0], rewards[-1], max(point[-1] for point in norms)) == ([0, 0], [5000, 5000], 99)
    assert 125 < len(rewards) <= 252
    assert (len(run["curves"]), run["curves_left_out"]) == (100, 402)
    assert [batch["step"] for batch in run["batches"]] == [1, 4, 6, 9, 12, 15, 17, 20]
    samples = run["batches"][0]["groups"][0]["samples"]
    assert (len(samples), samples[0]["reward"], samples[-1]["reward"]) == (16, 39, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a run folder."),
        (["a/run", "nowhere"], "nowhere is not a run folder."),
        (["a"], "a/run is."),
        (["a/run", "--output", "a/run/metrics.jsonl"], "is not a report"),
        (["a/run", "--output", "b"], "is not a report"),
        (["a/run", "--output", "a/run/run.json/page.html"], "Can't write"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_nothing(rl, page, project, snapshot, arguments, message):
    before = snapshot(project)
    status, _, err = rl("report", *arguments)
    assert (status, message in err, snapshot(project)) == (2, True, before)


def test_what_lies_beside_the_runs_of_a_sweep_is_left_out(rl, page, project, caplog):
    (project / "a/run.log").touch()
    (project / "a/starting").mkdir()
    status, out, _ = rl("report", "a/run", "a/run.log", "a/starting", "--output", "sweep.html")
    assert (status, [line.split()[0] for line in out.splitlines()[:-2]]) == (0, ["run", "run"])
    assert "not run folders: run.log, starting" in caplog.text
