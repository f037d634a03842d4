"""Which files `model.path` and `model.revision` name. The hub is a cache that the test fills, read offline."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from rl_config import ConfigError, ModelConfig, load_config
from rl_config.critic import critic_settings
from rl_controller.models import load_info, load_model, load_tokenizer, read_weights
from rl_controller.models.source import content_checksums, hub_commit

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The models that `nobody/tiny` has under each revision."""
    own = {"main": tiny.model_path("llama"), "v1": tiny.save_model(tmp_path / "v1", "qwen3", num_hidden_layers=3)}
    Path(own["v1"], "chat_template.jinja").write_text("the first template")
    repository = tmp_path / "cache" / "models--nobody--tiny"
    for part in ("refs", "blobs"):
        (repository / part).mkdir(parents=True)
    for revision, commit in COMMITS.items():
        (repository / "refs" / revision).write_text(commit)
        weights = shutil.copytree(own[revision], repository / "snapshots" / commit) / "model.safetensors"
        blob = weights.rename(repository / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest())
        weights.symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return own


@pytest.mark.parametrize(("revision", "name"), [(None, "main"), ("v1", "v1"), (COMMITS["v1"], "v1")])
def test_every_part_of_a_hub_model_is_of_its_revision(folders, revision, name):
    model, plain = ModelConfig(path="nobody/tiny", revision=revision, dtype="float32"), tiny.reference(folders[name])
    assert load_info(model).layers == plain.config.num_hidden_layers
    assert load_tokenizer(model).chat_template == Path(folders[name], "chat_template.jinja").read_text()
    for weights in (load_model(model).module.cpu().named_parameters(), read_weights(model)):
        torch.testing.assert_close(dict(weights), dict(plain.named_parameters()), atol=0, rtol=0)
    assert hub_commit(model) == COMMITS[name]
    assert content_checksums(model) == content_checksums(ModelConfig(path=folders[name]))


def test_an_unknown_revision_is_named(folders):
    with pytest.raises(ConfigError, match=r"model\.revision=v2"):
        load_info(ModelConfig(path="nobody/tiny", revision="v2"))


def test_checksums_follow_the_weights_and_not_the_card(tmp_path):
    model = ModelConfig(path=str(shutil.copytree(tiny.model_path(), tmp_path / "copy")))
    before, weights = content_checksums(model), tmp_path / "copy" / "model.safetensors"
    (tmp_path / "copy" / "README.md").write_text("Notes")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert [name for name, _ in content_checksums(model).items() - before.items()] == ["model.safetensors"]
    assert hub_commit(model) is None


def test_a_critic_has_the_revision_only_of_the_same_repository():
    for own, wanted in ({}, "v1"), ({"path": "nobody/other"}, None), ({"path": "nobody/other", "revision": "v2"}, "v2"):
        tree = {"model": {"path": "nobody/tiny", "revision": "v1"}, "algorithm": {"name": "ppo"}}
        assert critic_settings(load_config(tree | {"critic": {"model": own}}))[0].revision == wanted
