"""`rl chat`, against greedy decoding by plain transformers."""

import io
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import projects
import tiny
from rl_rollout import LocalSampler
from rl_trainer.commands.chat import command

SYSTEM = "be brief"
TEMPLATE = "<s>{{ mood }}" + tiny.TEMPLATE.removeprefix("<s>")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def continuation(folder, text, limit):
    tokenizer = tiny.tokenizer()
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    new = tiny.reference(Path(folder)).generate(ids, max_new_tokens=limit, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def replies(folder, messages, start="<s>", limit=10):
    """The answers to a chat in the tiny template."""
    found, text = [], start
    for message in messages:
        text += f"u:{message}</s>\na:"
        found.append(continuation(folder, text, limit))
        text += f"{found[-1]}</s>\n"
    return found


@pytest.fixture
def chat(rl, monkeypatch):
    """Pipes text to `rl chat --json`, and returns the completions and stderr."""

    def chat(source, text, *overrides):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape")), "utf-8"))
        status, out, err = rl("chat", str(source), "--json", *overrides)
        assert status == 0, err
        return [json.loads(line)["completion"] for line in out.splitlines()], err

    return chat


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished LoRA run, with a template, an argument for it and a system prompt."""
    project = projects.write_project(tmp_path_factory.mktemp("chat"))
    (project / "template.jinja").write_text(TEMPLATE)
    settings = [f"model.chat_template={project}/template.jinja", "data.chat_template_kwargs.mood=calm"]
    settings += [f"data.system_prompt={SYSTEM}", "model.lora.rank=4", "actor.optimizer.lr=0.03", "trainer.save_every=1"]
    projects.run_project(project, *settings)
    (project / "template.jinja").unlink()
    return project / "run"


@pytest.fixture
def copy(trained, project):
    return Path(shutil.copytree(trained, project / "copy"))


@pytest.mark.parametrize("part", ["", "model", "model/adapter", "checkpoints/step-000002"])
def test_a_run_answers_as_in_its_validation_and_remembers_the_chat(chat, trained, part):
    validated = json.loads((trained / "validation/step-000002.jsonl").read_text().splitlines()[1])["completion"]
    expected = replies(trained / "model", ["one two", "and?"], f"<s>calms:{SYSTEM}</s>\n")
    assert expected[0] == validated
    assert expected != replies(tiny.model_path(), ["one two", "and?"], f"<s>calms:{SYSTEM}</s>\n")
    found, err = chat(trained / part, "\ufeffone two\r\n\nand?\n/new\none two")
    assert found == [*expected, expected[0]]
    assert f"System prompt: {SYSTEM}" in err


def test_an_unfinished_run_answers_from_its_last_checkpoint_and_is_left_unchanged(chat, copy, snapshot):
    shutil.rmtree(copy / "checkpoints/step-000002")
    before = snapshot(copy)
    assert f"Loading {copy}/checkpoints/step-000001." in chat(copy, "a")[1]
    assert snapshot(copy) == before


def test_a_runs_stops_apply_and_its_tools_do_not(chat, copy):
    (whole,), _ = chat(copy, "a")
    config = copy / "config.yaml"
    changed = config.read_text().replace("stop: []", f"stop: {json.dumps([whole[2]])}")
    config.write_text(changed.replace("tools: []", "tools: [gone.py]"))
    found, err = chat(copy, "a")
    assert found == [whole[: whole.index(whole[2]) + 1]]
    assert "The run had rollout.tools. A chat offers no tools" in err


def test_overrides_win_and_a_seed_repeats_the_samples(chat, trained):
    found, _ = chat(
        trained, "a", "data.system_prompt=null", "data.chat_template_kwargs.mood=x", "rollout.temperature=0"
    )
    assert found == replies(trained / "model", ["a"], "<s>x")
    first, again, other = (
        chat(trained, "a\n/new\na", "rollout.temperature=1", f"trainer.seed={seed}")[0] for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first, *other}) == 4


def test_a_model_without_a_template_continues_each_line(chat, project):
    folder = Path(shutil.copytree(tiny.model_path(), project / "base"))
    (folder / "chat_template.jinja").unlink()
    found, err = chat("base", "one two\none\udcff two", "rollout.max_new_tokens=6")
    assert found == [continuation(folder, "one two", 6)] * 2
    assert "continues each line as plain text" in err


def test_a_long_chat_loses_its_oldest_turns_and_a_huge_message_is_named(rl, chat, monkeypatch):
    messages = ["a" * 90, "b" * 90, "c" * 90]
    found, err = chat(tiny.model_path(), "\n".join(messages), "rollout.max_new_tokens=10")
    assert found[2] == continuation(
        tiny.model_path(), f"<s>u:{'b' * 90}</s>\na:{found[1]}</s>\nu:{'c' * 90}</s>\na:", 10
    )
    assert err.count("not shown its 1 oldest exchange") == 1

    monkeypatch.setattr(sys, "stdin", io.StringIO(f"a\n{'b' * 300}\nc"))
    status, out, err = rl("chat", tiny.model_path(), "rollout.max_new_tokens=10")
    assert (status, out) == (2, replies(tiny.model_path(), ["a"])[0] + "\n")
    assert "stdin, line 2: its prompt of 307 tokens leaves no room" in err


def test_at_a_terminal_replies_stream_and_a_mistake_or_ctrl_c_ends_only_one(rl, monkeypatch):
    generate, screen, seen = LocalSampler.generate, Terminal(), []
    screen.flush = lambda: seen.append(screen.getvalue())
    monkeypatch.setattr("rl_rollout.local.sampler.REPORT_SECONDS", 0)

    async def interrupted(self, request):
        if tiny.TOKENS.index("7") in request.prompt_ids[:4]:
            signal.raise_signal(signal.SIGINT)
        return await generate(self, request)

    monkeypatch.setattr(LocalSampler, "generate", interrupted)
    monkeypatch.setattr(sys, "stdin", Terminal(f"7\n{'b' * 300}\none\ntwo\n"))
    monkeypatch.setattr(sys, "stdout", screen)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, err = rl("chat", tiny.model_path(), "rollout.max_new_tokens=20")
    finally:
        signal.signal(signal.SIGINT, earlier)
    first, second = replies(tiny.model_path(), ["one", "two"], limit=20)
    cut = screen.getvalue().split("> ")[1]  # What the model wrote before the Ctrl-C took effect.
    assert len(cut) < len(replies(tiny.model_path(), ["7"], limit=20)[0])
    assert (status, screen.getvalue()) == (0, f"> {cut}> > {first}\n> {second}\n> ")
    unfinished = {f"> {cut}> > {first[:end]}" for end in range(1, len(first))}
    unfinished |= {f"> {cut}> > {first}\n> {second[:end]}" for end in range(1, len(second))}
    assert unfinished & set(seen)
    assert ("Stopped." in err, "Message 2: its prompt" in err) == (True, True)


def test_a_reply_cannot_steer_the_terminal(capsys):
    screen = command._Screen()
    for text in ("a\x1b", "a\x1b[2J\x07", "a", "a\x1b[2J\x07\nb"):
        screen.show(text)
    assert capsys.readouterr().out == "a\\u001b[2J\\u0007\nb"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./nowhere"], "nowhere is not a folder"),
        (["config.yaml"], "config.yaml is not a folder"),
        (["copy/samples"], "has no config.json"),
        (["copy", "temperature=1"], "Did you mean rollout.temperature?"),
        (["copy", "actor.optimizer.lr=1"], "no use for actor.optimizer.lr. It takes: cluster.device,"),
        (["copy", "rollout.temperature=-1"], "rollout.temperature must be"),
        (["copy", "rollout.top_p=0.5"], "rollout.top_p has no effect on greedy replies"),
        (["copy", "hello"], "not of the form key=value"),
        (["copy", "data.chat_template=false"], "since data.chat_template is false"),
    ],
)
def test_a_mistake_exits_with_2(rl, copy, arguments, message):
    status, out, err = rl("chat", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_run_without_weights_or_with_code_of_its_own_is_refused(rl, copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("trust_remote_code: false", "trust_remote_code: true"))
    assert "If you trust it, add model.trust_remote_code=true" in rl("chat", "copy")[2]
    for name in ("model", "checkpoints"):
        shutil.rmtree(copy / name)
    assert "has no model or checkpoint yet" in rl("chat", "copy")[2]
