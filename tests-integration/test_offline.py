"""Whole runs of SFT and DPO on a tiny model, against plain transformers."""

import json

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

import projects
import tiny
import tiny_vision
from episodes import byte_tokenizer
from rl_engines import FsdpEngine
from rl_trainer.run.files import read_lines

LR, BETA = 1e-2, 0.3
CHATS = [["a", "one two"], ["what is 1+1?", "2", "and 2+2?", "it is 4."], ["say it", "it"]]
PAIRS = [("a b c d e f g h i j k l m n o p", "yes", "no, never"), ("hello", "hello to you", "bye"), ("b", "c", "")]


def chat(texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def project(tmp_path):
    write_rows(tmp_path / "sft.jsonl", [{"messages": chat(texts)} for texts in CHATS])
    write_rows(tmp_path / "dpo.jsonl", [dict(zip(("prompt", "chosen", "rejected"), x, strict=True)) for x in PAIRS])
    config = {
        "model": {"path": tiny.model_path(), "dtype": "float32"},
        "data": {"train": "sft.jsonl", "val": "sft.jsonl"},
        "algorithm": {"name": "sft"},
        # An epsilon this large keeps Adam from turning rounding errors in tiny gradients into whole steps.
        "actor": {"optimizer": {"lr": LR, "eps": 1e-3, "weight_decay": 0, "max_grad_norm": 1e9}},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": 3, "prompts_per_step": 3, "output_dir": "run"},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return tmp_path


def dpo(project):
    files = (f"data.{split}={project / 'dpo.jsonl'}" for split in ("train", "val"))
    return "algorithm.name=dpo", f"algorithm.beta={BETA}", *files


def reply_logprobs(model, texts):
    """Of each token that the assistant writes in the tiny template, spelt out here."""
    encode, prompt, found = tiny.tokenizer().encode, "<s>", []
    for question, reply in zip(texts[::2], texts[1::2], strict=True):
        prompt += f"u:{question}</s>\na:"
        found.append(tiny.logprobs(model, encode(prompt), encode(f"{reply}</s>")))
        prompt += f"{reply}</s>\n"
    return torch.cat(found)


def sft_metrics(model):
    return {"loss": -torch.cat([reply_logprobs(model, texts) for texts in CHATS]).mean()}


def dpo_metrics(model):
    initial = tiny.reference(tiny.model_path()).requires_grad_(False)

    def rewards(side):
        chats = [[pair[0], pair[side]] for pair in PAIRS]
        return BETA * torch.stack([(reply_logprobs(model, x) - reply_logprobs(initial, x)).sum() for x in chats])

    chosen, rejected = rewards(1), rewards(2)
    means = {"margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}
    means["loss"] = -torch.nn.functional.logsigmoid(chosen - rejected)
    return {name: values.mean() for name, values in means.items()}


def assert_as_plain_training(history, folder, metrics_of):
    model = tiny.reference(tiny.model_path())
    adam = torch.optim.AdamW(model.parameters(), LR, eps=1e-3, weight_decay=0)

    def assert_line(line, prefix):
        wanted = {f"{prefix}/{name}": value.item() for name, value in metrics_of(model).items()}
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, abs=1e-4, rel=1e-4)

    assert_line(history[0], "val")
    for line in history[1:]:
        assert_line(line, "actor")
        metrics_of(model)["loss"].backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert line["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        adam.step()
        adam.zero_grad()
    assert_line(history[-1], "val")
    wanted = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.testing.assert_close(projects.weights(folder / "model"), wanted, atol=1e-4, rtol=0)


def test_sft_trains_as_plain_transformers_does(run, project):
    history = run("actor.max_tokens_per_micro_batch=24")
    assert_as_plain_training(history, project / "run", sft_metrics)
    assert history[1]["actor/tokens"] == sum(len(text) + 1 for texts in CHATS for text in texts[1::2])


@pytest.mark.parametrize(
    ("cut", "passes"),
    [("max_tokens_per_micro_batch=100", 1), ("max_tokens_per_micro_batch=24", 2), ("micro_batch_size=1", 2)],
)
def test_dpo_trains_as_plain_transformers_does_and_in_one_pass_where_pairs_fit(run, project, monkeypatch, cut, passes):
    scored, forward = [], FsdpEngine.forward
    monkeypatch.setattr(
        FsdpEngine, "forward", lambda self, x, **more: scored.append(len(x)) or forward(self, x, **more)
    )
    history = run(*dpo(project), f"actor.{cut}")
    assert_as_plain_training(history, project / "run", dpo_metrics)
    assert (history[0]["val/accuracy"], history[-1]["val/accuracy"]) == pytest.approx((0, 1))
    # Two validations score with both models. A step scores with the reference, and in a second pass with the actor.
    assert scored.count(2 * len(PAIRS)) == 2 * 2 + 3 * passes


def test_a_pairs_prompt_is_computed_once(run, project):
    lengths = []

    def note(module, arguments):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            lengths.append(arguments[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run(*dpo(project), "trainer.steps=1", "trainer.prompts_per_step=1", "data.shuffle=false")
    prompt, chosen, rejected = PAIRS[0]
    assert lengths[-1] == len(tiny.tokenizer().encode(f"<s>u:{prompt}</s>\na:")) + len(chosen) + len(rejected)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_lora_learns_and_a_resume_is_exact(run, project, name):
    settings = "model.lora.rank=4", "trainer.prompts_per_step=2", *(dpo(project) if name == "dpo" else ())
    whole = run(*settings, "trainer.steps=4", "trainer.eval_every=2", name="whole")
    run(*settings, "trainer.steps=2")
    assert run(*settings, "trainer.steps=4", "trainer.eval_every=2") == whole
    assert torch.equal(projects.weights(project / "run" / "model"), projects.weights(project / "whole" / "model"))
    # The reference is the base model, and validation's last batch is short.
    wanted = {"sft": sft_metrics, "dpo": dpo_metrics}[name](tiny.reference(project / "run" / "model"))["loss"]
    assert whole[0]["val/loss"] > whole[-1]["val/loss"] == pytest.approx(wanted.item(), abs=1e-4)


def test_the_lowest_loss_is_kept_reported_and_exported(rl, project):
    write_rows(project / "other.jsonl", [{"messages": chat(["a", "one 2 it"])}])
    settings = "data.val=other.jsonl", "trainer.keep_best=val/loss", "trainer.keep_checkpoints=1", "trainer.steps=16"
    status, output, errors = rl("train", "config.yaml", *settings)
    assert status == 0, errors
    losses = {line["step"]: line["val/loss"] for line in read_lines(project / "run" / "metrics.jsonl")}
    best = min(losses, key=losses.get)
    assert 0 < best < 16
    assert f"Step {best} had the lowest val/loss" in output
    assert sorted(int(x.name[5:]) for x in (project / "run" / "checkpoints").glob("step-*")) == [best, 16]
    assert f"val/loss {losses[best]:.3g} at step {best}" in rl("report", "run")[1]
    assert rl("export", "run", "--step", "best")[0] == 0
    card = (project / "run" / "exports" / f"step-{best:06}" / "README.md").read_text()
    assert f"| `val/loss` | {losses[0]:.4g} | {losses[best]:.4g} |" in card
    assert "max_tokens: 4096" in card
    assert not [word for word in ("reinforcement", "rollout", "clip_low", "Reward") if word in card]


def test_preview_marks_what_is_trained(rl, project):
    assert "<s>u:what is 1+1?</s>\na:⟦2</s>⟧\nu:and 2+2?</s>\na:⟦it is 4.</s>⟧\n" in rl("preview", "config.yaml")[1]
    lines = [json.loads(line) for line in rl("preview", "config.yaml", "--json", *dpo(project))[1].splitlines()]
    shown = [(each["side"], each["trained"], each["trained_tokens"]) for each in lines[2]["sequences"]]
    assert (len(lines), shown) == (3, [("chosen", ["c</s>"], 2), ("rejected", ["</s>"], 1)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train config.yaml rollout.temperature=0.5 reward.functions=math", "rollout.temperature, reward.functions"),
        ("train config.yaml algorithm.kl_coef=0.1", "doesn't read algorithm.kl_coef"),
        ("train config.yaml trainer.mode=rollout_only", "doesn't read trainer.mode"),
        ("train config.yaml data.max_prompt_tokens=9", "limited by data.max_tokens"),
        ("train config.yaml algorithm.beta=0.2", "algorithm.beta is only for algorithm.name=dpo, not sft"),
        ("train config.yaml algorithm.name=grpo data.max_tokens=9", "data.max_tokens is only for"),
        ("train config.yaml data.train=dpo.jsonl", "dpo.jsonl, line 1: this row has no assistant turn"),
        ("eval config.yaml", "`rl eval` runs rewards"),
        ("score config.yaml sft.jsonl", "`rl score` runs rewards"),
    ],
)
def test_what_would_be_ignored_is_refused_before_a_run_folder_is_made(rl, project, arguments, message):
    status, _, errors = rl(*arguments.split())
    assert (status, message in errors, (project / "run").exists()) == (2, True, False), errors


def test_plan_and_check_have_no_sampler(rl, project):
    status, output, errors = rl("check", "config.yaml", "--json", *dpo(project))
    assert status == 0, errors
    assert not [name for name in json.loads(output) if "sampler" in name]
    status, output, errors = rl("plan", "config.yaml", *dpo(project))
    assert (status, "reference" in output, "rollout" in output) == (0, True, False), errors


def test_the_exported_template_writes_tools_as_they_were_trained(rl, project):
    tokens = byte_tokenizer()
    ends = {"bos_token_id": None, "eos_token_id": tokens.eos_token_id}
    tokens.save_pretrained(
        tiny.save_model(project / "base", vocab_size=len(tokens), max_position_embeddings=512, **ends)
    )
    tools = [{"type": "function", "function": {"name": "add"}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}]}
    write_rows(project / "sft.jsonl", [{"messages": [*chat("a"), call], "tools": tools}])
    settings = "config.yaml", "model.path=base", "trainer.steps=1"
    trained = json.loads(rl("preview", *settings, "--json")[1])["sequences"][0]["text"]
    assert "<tool_call>" in trained
    assert (rl("train", *settings)[0], rl("export", "run")[0]) == (0, 0)
    for folder in ("model", "exports/step-000001"):
        exported = AutoTokenizer.from_pretrained(project / "run" / folder)
        assert exported.apply_chat_template([*chat("a"), call], tools, tokenize=False) == trained + "\n"


def test_rows_with_pictures_have_the_loss_of_plain_transformers(run, project):
    tiny_vision.picture(0).save(project / "0.png")
    write_rows(project / "sft.jsonl", [{"prompt": "<image>what?", "completion": "red", "images": ["0.png"]}])
    history = run(f"model.path={(path := tiny_vision.model_path())}", "trainer.steps=1")
    model, processor = tiny_vision.reference(path), AutoProcessor.from_pretrained(path)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what?"}]}]
    _, inputs = tiny_vision.plain_inputs(processor, messages, [tiny_vision.picture(0)])
    reply = tiny.tokenizer().encode("red</s>")
    wanted = torch.nn.functional.cross_entropy(tiny_vision.outputs(model, inputs, reply)[0], torch.tensor(reply)).item()
    assert history[1]["actor/loss"] == pytest.approx(wanted, abs=1e-4)
    assert history[1]["val/loss"] < history[0]["val/loss"]
