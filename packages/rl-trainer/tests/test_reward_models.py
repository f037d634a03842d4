import asyncio
import contextlib
import json
import random
import re
from dataclasses import replace

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import tiny
from rl_config import ConfigError, JudgeConfig, ModelConfig, RewardConfig, RewardModelConfig
from rl_reward import RewardLoop, Sample
from rl_reward.models import Classifier, check_models
from rl_reward.models.writer import Writer

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16, "max_position_embeddings": 48}
LABELS = {"id2label": {0: "BAD", 1: "GOOD", 2: "OTHER"}, "pad_token_id": tiny.PAD}
CHAT = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]


def save(folder, kind="llama", template=tiny.TEMPLATE, specials="<s> $A", **changes):
    settings = {"vocab_size": tiny.VOCAB, "num_attention_heads": 2, "initializer_range": 0.3, **SIZES}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, **settings | (changes if "id2label" in changes else {"num_labels": 1} | changes)
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    ids = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(specials, special_tokens=ids)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return model


def encode(text):
    return tiny.tokenizer()(text, add_special_tokens=False).input_ids


@torch.no_grad()
def direct(model, ids):
    return model(torch.tensor([ids])).logits[0]


def load(folder):
    return Classifier(ModelConfig(path=str(folder), dtype="float32"), tiny.device(), "reward.models.3")


class Colocated:
    shared = True

    def __init__(self, folder):
        self.model, self.turns = load(folder), 0
        self.classify = self.model.classify
        self.model.sleep()

    @contextlib.asynccontextmanager
    async def turn(self):
        self.turns += 1
        self.model.wake()
        yield
        self.model.sleep()


def score(served, samples, path, **settings):
    config = RewardConfig(models=[RewardModelConfig(path=str(path), **settings)])
    with RewardLoop(config) as loop:
        return asyncio.run(loop.score(samples, replicas=lambda index: served))


@pytest.mark.parametrize(
    ("kind", "settings", "batched"),
    [
        ("llama", {"pad_token_id": tiny.EOS}, True),
        ("gpt2", {"pad_token_id": None}, True),
        ("distilbert", LABELS | {"hidden_dim": 16}, True),
        ("fnet", LABELS, False),
    ],
)
def test_concurrent_calls_equal_direct_scoring(tmp_path, kind, settings, batched):
    model, classifier, rng = save(tmp_path, kind, **settings), load(tmp_path), random.Random(0)
    texts = [[*tiny.random_ids(rng, 0, 40), last] for last in range(tiny.VOCAB)]

    async def main():
        dropped = asyncio.create_task(classifier.classify([5]))
        await asyncio.sleep(0)
        dropped.cancel()
        return await asyncio.gather(*map(classifier.classify, texts))

    expected = torch.stack([direct(model, ids) for ids in texts])
    torch.testing.assert_close(torch.tensor(asyncio.run(main())), expected, atol=1e-4, rtol=1e-4)
    assert (classifier.progress < 10) == batched
    classifier.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        asyncio.run(classifier.classify([5]))


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.TEMPLATE.removeprefix("<s>")])
def test_a_model_reads_through_its_own_template_with_one_bos_in_one_turn(tmp_path, template):
    model = save(tmp_path, template=template.removesuffix("a:").replace("\n", ""), pad_token_id=tiny.EOS)
    served, first = Colocated(tmp_path), Sample(prompt="hi", completion="yes", completion_ids=[9, 9], text="other")
    scores = score(served, [first, Sample(prompt=CHAT, completion="no")], tmp_path, weight=2)
    texts = ["<s>u:hi</s>a:yes</s>", "<s>s:be</s>u:hi</s>a:no</s>"]
    assert [s.reward for s in scores] == pytest.approx([2 * direct(model, encode(t)).item() for t in texts], abs=1e-4)
    assert served.turns == 1


def test_a_label_gives_its_log_odds_and_an_overlong_text_keeps_its_end(tmp_path):
    model = save(tmp_path, "distilbert", template=None, specials="<s> $A </s>", hidden_dim=16, **LABELS)
    samples = [Sample(prompt="it is", completion=" fine"), Sample(prompt="x" * 99, completion="end")]
    scores = score(Colocated(tmp_path), samples, tmp_path, label="good")
    chances = [direct(model, encode(f"<s>{text}</s>")).softmax(0)[1] for text in ("it is fine", "x" * 43 + "end")]
    assert [s.reward for s in scores] == pytest.approx([chance.logit().item() for chance in chances], abs=1e-4)
    assert [s.metrics for s in scores] == [{"overlong": 0}, {"overlong": 1}]
    for label in (None, 3, -1, "fine"):
        with pytest.raises(ConfigError, match=r"reward\.models\.0\.label.*1: GOOD"):
            check_models(RewardConfig(models=[RewardModelConfig(path=str(tmp_path), label=label)]))


def test_a_served_judge_gets_its_question_as_a_chat():
    asked = []

    class Echo:
        shared = False

        async def generate(self, ids, max_new_tokens):
            asked.append((ids, max_new_tokens))
            return [*ids[6:-4], tiny.EOS, *encode(" 9")]

    samples = [Sample(prompt="q", completion=completion) for completion in ("7", "none", "7" * 300)]
    scores = score(Echo(), samples, tiny.model_path(), judge=JudgeConfig(prompt="{prompt}? {completion}"))
    question = encode("<s>u:q? 7</s>\na:")
    assert asked[0] == (question, 256 - len(question))
    assert [(s.reward, s.metrics["overlong"]) for s in scores] == [(7, 0), (None, 0), (None, 1)]


def test_a_standalone_model_starts_at_once_and_a_shared_one_gets_the_whole_batch(tmp_path):
    save(tmp_path, template=None, specials="$A")
    calls = []

    class Recorder:
        def __init__(self, index):
            self.index, self.shared = index, index == 1

        async def classify(self, ids):
            calls.append((self.index, text := tiny.tokenizer().decode(ids)))
            if text == "x":
                raise LookupError("replica")
            return [self.index + 1.0]

        @contextlib.asynccontextmanager
        async def turn(self):
            calls.append("turn")
            yield

    async def late():
        while not calls:
            await asyncio.sleep(0)
        return Sample(prompt="", completion="b")

    async def main(loop):
        early = Sample(prompt="", completion="a")
        scores = await loop.score([late(), early, replace(early, error="It crashed")], replicas=Recorder)
        assert [s.reward for s in scores] == [21, 21, None]
        assert calls[0] == (0, "a")
        assert [call for call in calls if call[0] != 0] == ["turn", (1, "b"), (1, "a")]
        with pytest.raises(LookupError, match="replica"):
            await loop.score([replace(early, completion="x"), asyncio.Future()], replicas=Recorder)

    models = [RewardModelConfig(path=str(tmp_path), weight=weight) for weight in (1, 10)]
    with RewardLoop(RewardConfig(models=models)) as loop:
        asyncio.run(main(loop))


def test_a_loop_alone_serves_its_models_itself_and_refuses_a_layout(tmp_path):
    model = save(tmp_path, template=None)
    entry = RewardModelConfig(path=str(tmp_path), dtype="float32")
    with RewardLoop(RewardConfig(models=[entry])) as loop:
        for text in ("yes", "no"):
            (result,) = asyncio.run(loop.score([Sample(prompt="q ", completion=text)]))
            assert result.reward == pytest.approx(direct(model, encode(f"<s>q {text}")).item(), abs=1e-4)
    judge = JudgeConfig(prompt="{completion}", max_new_tokens=3)
    with RewardLoop(RewardConfig(models=[RewardModelConfig(path=tiny.model_path(), judge=judge)])) as loop:
        (result,) = asyncio.run(loop.score([Sample(prompt="q", completion="a")]))
        assert (result.metrics, result.failed) == ({"overlong": 0}, False)
    for name, value in [("backend", "vllm"), ("devices", 2), ("options", {"enforce_eager": True})]:
        config = RewardConfig(models=[replace(entry, **{name: value})])
        with RewardLoop(config) as loop, pytest.raises(ConfigError, match=rf"reward\.models\.0\.{name}"):
            asyncio.run(loop.score([Sample(prompt="q", completion="a")]))


def test_a_local_judge_writes_in_batches_what_transformers_writes_alone():
    writer = Writer(ModelConfig(path=tiny.model_path(), dtype="float32"), tiny.device(), "reward.models.0", 4)
    plain, rng = AutoModelForCausalLM.from_pretrained(tiny.model_path(), dtype=torch.float32), random.Random(0)
    jobs = [(tiny.random_ids(rng, 1, 20), rng.choice([3, 12])) for _ in range(12)]

    async def main():
        return await asyncio.gather(*(writer.generate(*job) for job in jobs))

    for (ids, most), reply in zip(jobs, asyncio.run(main()), strict=True):
        given = torch.tensor([ids])
        expected = plain.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=most, do_sample=False)
        assert reply == expected[0, len(ids) :].tolist()


def test_a_model_whose_scores_would_be_random_is_refused_by_key(tmp_path):
    save(tmp_path / "classifier")
    model = RewardModelConfig(path=str(tmp_path / "classifier"))
    for changes, message in [
        ({"path": tiny.model_path()}, "not a sequence classifier"),
        ({"path": str(tmp_path)}, "can't load the configuration"),
        ({"judge": JudgeConfig(prompt="{completion}")}, "is a classifier"),
    ]:
        with pytest.raises(ConfigError, match=rf"^reward\.models\.1\.path: .*{message}"):
            check_models(RewardConfig(models=[model, replace(model, **changes)]))
    tiny.save_model(tmp_path, architectures=None)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"architectures": ["LlamaForSequenceClassification"]}))
    with pytest.raises(ConfigError, match=re.escape("reward.models.3.path") + ".*score.weight"):
        load(tmp_path)
