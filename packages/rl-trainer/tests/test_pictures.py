"""Rows with images and videos, from the file to a trained model."""

import io
import json
import shutil

import pytest
from PIL import Image
from transformers import AutoProcessor

import tiny
import tiny_vision
from projects import run_project, write_project
from rl_config import ConfigError, DataConfig, load_config
from rl_trainer import load_prompts
from rl_trainer.data import pictures, read_rows, to_examples
from rl_trainer.given import Given
from rl_trainer.run.identity import contents
from rl_trainer.sampling.experience import Experience
from tiny_vision import picture

IMAGE = {"type": "image"}
ENVIRONMENT = """
class Game:
    def reset(self):
        return " go on"

    def step(self, action):
        return "more", len(action) / 10, False
"""


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return [{"role": "user", "content": content}]


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_rows(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def examples(source, **settings):
    return to_examples(read_rows([source], "data.train"), DataConfig(**settings))


@pytest.fixture
def project(tmp_path):
    for seed in range(4):
        picture(seed).save(tmp_path / f"{seed}.png")
    picture(4, 48, 48).save(tmp_path / "large.png")
    write_project(tmp_path)
    rows = [{"prompt": "<image>what?", "images": [f"{seed}.png"]} for seed in range(2)]
    rows += [{"prompt": "a<video>b", "videos": [["2.png", "3.png"]]}, {"prompt": "none"}]
    write_rows(tmp_path / "train.jsonl", *rows)
    write_rows(tmp_path / "val.jsonl", *rows[1:])
    return tmp_path


@pytest.mark.parametrize(
    ("row", "settings", "content"),
    [
        ({"prompt": user("a<image>b"), "images": [{"bytes": png(0), "path": "x"}]}, {}, [text("a"), IMAGE, text("b")]),
        ({"prompt": user("a"), "image": picture(0)}, {}, [IMAGE, text("a")]),
        ({"prompt": user([text("a"), IMAGE | {"text": None}]), "images": [png(0)]}, {}, [text("a"), IMAGE]),
        ({"prompt": user([IMAGE | {"image": picture(0)}])}, {}, [IMAGE]),
        ({"input": "a<image>", "photos": [picture(0)]}, {"image_key": "photos"}, [text("a"), IMAGE]),
    ],
)
def test_the_forms_of_verl_trl_and_slime_are_read(row, settings, content):
    (example,) = examples(row, **settings)
    assert example.prompt == user(content)
    assert [image.tobytes() for image in example.pictures.read("")[0]] == [picture(0).tobytes()]


def test_text_stays_text():
    assert examples({"prompt": "an <image> tag"})[0].prompt == "an <image> tag"
    assert examples({"prompt": user([text("a"), text("b")])})[0].prompt == user("ab")
    assert examples({"prompt": "a", "image": "ubuntu:24.04"}, image_key="")[0].pictures is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": ["0.png"]}, "2 places for images .* the row has 1"),
        ({"prompt": "<image>", "images": None}, "1 places for images .* the row has 0"),
        ({"images": ["gone.png"]}, "gone.png. There is no such file"),
        ({"images": ["reward.py"]}, "reward.py. It is no PNG"),
        ({"images": ["cut.png"]}, "cut.png.*truncated"),
        ({"images": ["large.png"]}, "48 x 48 pixels, and the limit is 2,000"),
        ({"images": ["https://example.invalid/a.png"]}, "is a URL"),
        ({"prompt": user([{"type": "image_url", "image_url": {"url": "http://example.invalid"}}])}, "is a URL"),
        ({"images": [{"image": "0.png", "max_pixels": 9}]}, "`max_pixels` is not supported"),
        ({"videos": [{"video": "a.mp4"}]}, "must be a list of frames"),
        ({"prompt": user([{"type": "audio"}])}, "must be of type text, image or video"),
    ],
)
def test_a_bad_picture_names_its_row(project, monkeypatch, row, message):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 2000)
    (project / "cut.png").write_bytes(png(0)[:200])
    file = write_rows(project / "rows.jsonl", {"prompt": "a", "images": ["0.png"]}, {"prompt": "a"} | row)
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 2: .*{message}"):
        examples(file)


def test_a_runs_identity_follows_the_pixels_and_not_the_folder(project, tmp_path_factory):
    def identity(source):
        return contents(examples(source), [], Given())

    moved = shutil.copytree(project, tmp_path_factory.mktemp("moved") / "project")
    assert identity(moved / "train.jsonl") == identity(project / "train.jsonl")
    picture(9).save(moved / "3.png")
    assert identity(moved / "train.jsonl") != identity(project / "train.jsonl")
    assert identity({"prompt": "a", "image": picture(0)}) != identity({"prompt": "a", "image": picture(1)})


def test_a_prompts_length_counts_its_pictures_as_the_processor_is_set(project):
    write_rows(project / "train.jsonl", *({"prompt": "a", "image": name} for name in ("0.png", "large.png", "1.png")))

    def lengths(*overrides):
        own = [f"model.path={tiny_vision.model_path()}", "data.max_prompt_tokens=30", *overrides]
        return [len(prompt.ids) for prompt in load_prompts(load_config(project / "config.yaml", own))]

    assert lengths() == [14, 14]
    assert lengths("model.processor.size={shortest_edge: 64, longest_edge: 1024}") == [14, 26, 14]


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        (None, "data.shuffle=false", "line 1: this row has pictures, but model.path=.* none of the families"),
        (None, "model.processor.do_resize=false", "model.processor is for vision-language models"),
        ("idefics3", "data.shuffle=false", "line 3: .* idefics3 models take no videos"),
        ("qwen3_vl", "model.processor.sise=1", "model.processor.sise is no setting"),
        ("qwen3_vl", "rollout.agent=agent.py:solve", "line 1: this row has pictures, but rollout.agent"),
    ],
)
def test_pictures_are_never_dropped(project, monkeypatch, family, override, message):
    monkeypatch.chdir(project)
    (project / "agent.py").write_text("def solve(row, url):\n    return 1\n")
    path = tiny_vision.model_path(family) if family else tiny.model_path()
    with pytest.raises(ConfigError, match=message):
        load_prompts(load_config(project / "config.yaml", [f"model.path={path}", override]))


def test_a_run_with_an_environment_trains_on_what_it_sampled_and_replays_and_exports(project):
    (project / "game.py").write_text(ENVIRONMENT)
    size = {"shortest_edge": 1024, "longest_edge": 1024}
    own = [f"model.path={tiny_vision.model_path()}", f"model.processor.size={json.dumps(size)}", "algorithm.name=ppo"]
    own += ["trainer.steps=1", "trainer.prompts_per_step=4", "rollout.samples_per_prompt=2", "data.shuffle=false"]
    own += [f"rollout.environment={project}/game.py:Game", "rollout.max_turns=2", "rollout.max_new_tokens=30"]
    history = run_project(project, *own)
    assert history[-1]["rollout/logprob_gap"] < 1e-5

    run_project(project, *own, "trainer.mode=rollout_only", name="sampled")
    batch = Experience.load(next((project / "sampled").rglob("*.safetensors"))).batch
    assert [len({id(media) for media in batch[rows]["media"]}) for rows in batch.groups()] == [1] * 4
    processor = AutoProcessor.from_pretrained(project / "run" / "model")
    _, inputs = tiny_vision.plain_inputs(processor, user([IMAGE, text("what? go on")]), [Image.open(project / "0.png")])
    first = batch[0].batch
    assert first["prompt_ids"].tolist() == inputs["input_ids"][0].tolist()
    columns = (first[name].tolist() for name in ("response_ids", "sampler_logprobs", "loss_mask"))
    assert tiny_vision.gap(tiny_vision.reference(tiny_vision.model_path()), inputs, *columns) < 1e-4

    run_project(project, *own, "trainer.mode=train_only", f"trainer.replay={project / 'sampled'}", name="replayed")
    folders = tiny_vision.model_path(), project / "run" / "model", project / "replayed" / "model"
    start, trained, replayed = (tiny_vision.reference(folder).model.visual.pos_embed.weight for folder in folders)
    assert trained.equal(replayed)
    assert not trained.equal(start)
