import asyncio
import contextlib
import json
import random
import re
from dataclasses import replace

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

import tiny
from rl_config import ConfigError, JudgeConfig, ModelConfig, RewardConfig, RewardModelConfig
from rl_reward import RewardLoop, Sample
from rl_reward.models import Classifier, RewardModelManager, check_models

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
        loop.attach(RewardModelManager(config, lambda index: served))
        return asyncio.run(loop.score(samples))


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
