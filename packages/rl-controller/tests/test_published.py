"""What is read from folders as they are published, and what is refused."""

import sys

import pytest
import torch

import hub_server
import published
import sources
import tiny
from rl_config import ConfigError, LoraConfig, ModelConfig
from rl_controller.models import import_bitsandbytes, load_info, load_module, read_weights, weights

HOST = torch.device("cpu")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "settings", "context"),
    [
        ("qwen3", {"max_position_embeddings": 64, "rope_parameters": None, "rope_scaling": YARN}, 256),
        ("qwen3", {"max_position_embeddings": 80, "rope_parameters": YARN}, 256),
        ("qwen3", {"max_position_embeddings": 256, "rope_parameters": YARN}, 256),
        ("qwen3", {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, 128),
        ("qwen3", {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 64),
        (
            "olmo3",
            {
                "max_position_embeddings": 64,
                "rope_parameters": {"sliding_attention": {"rope_type": "default"}, "full_attention": YARN},
            },
            256,
        ),
    ],
)
def test_the_context_includes_yarns_factor_once(tmp_path, family, settings, context):
    published.change_config(tiny.save_model(tmp_path, family), **settings)
    assert load_info(ModelConfig(path=str(tmp_path))).context_length == context


def fp8(folder):
    return published.save_fp8(tiny.save_model(folder / "plain", "qwen3"), folder / "model")


def experts(folder):
    return tiny.save_model(folder, "qwen3-moe")


@pytest.mark.parametrize(
    ("write", "lost", "message"),
    [
        (fp8, "layers.1.mlp.up_proj.weight_scale_inv", r"lacks the scales of .*layers\.1\.mlp\.up_proj"),
        (fp8, "layers.1.mlp.up_proj.", r"lacks 1 of .*layers\.1\.mlp\.up_proj"),
        (lambda x: published.save_mxfp4(x / "a", x / "b"), "1.mlp.experts.down_proj_scales", "lacks the scales of"),
        (lambda x: published.save_wrapper(x, "mistral3"), "1.mlp.up_proj", r"lacks 1 of .*layers\.1\.mlp\.up_proj"),
        (lambda x: published.save_wrapper(x, "qwen3_5"), "1.mlp.up_proj", r"lacks 1 of .*layers\.1\.mlp\.up_proj"),
        (experts, "layers.1.mlp.experts.2.up_proj", r"parts of .*layers\.1\.mlp\.experts\.gate_up_proj are missing"),
        (experts, "layers.1.mlp.experts.2.", r"layers\.1\.mlp\.experts\.\w+ has the shape \[3,"),
    ],
)
def test_a_folder_that_lacks_weights_is_refused_however_it_is_read(tmp_path, write, lost, message):
    sources.change_tensors(path := write(tmp_path), lambda x: {key: x[key] for key in x if lost not in key})
    with pytest.raises(ConfigError, match=message):
        load_module(ModelConfig(path=path), HOST, torch.float32)
    with pytest.raises(ConfigError, match=message):
        list(read_weights(ModelConfig(path=path)))
    with pytest.raises(ConfigError, match=message):
        list(read_weights(ModelConfig(path=path), rows={"model.layers.1.mlp.experts.down_proj": range(2)}))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_rank_reads_only_its_layers_and_experts(tmp_path, monkeypatch, adapted):
    path = published.save_fp8(experts(tmp_path / "plain"), tmp_path / "model")
    stacks = [f"model.layers.1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    if adapted:
        targets = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
        published.save_adapter(tmp_path / "plain", tmp_path / "adapter", **targets)
        published.change_config(tmp_path / "adapter", "adapter_config.json", base_model_name_or_path=path)
    model = ModelConfig(path=str(tmp_path / "adapter") if adapted else path)
    whole, read, dequantized = dict(read_weights(model)), [], weights.dequantized
    monkeypatch.setattr(weights, "dequantized", lambda key, *rest: read.append(key) or dequantized(key, *rest))

    elsewhere = {name: range(0) for name in whole if ".layers.0." in name}
    own = dict(read_weights(model, rows=elsewhere | dict.fromkeys(stacks, range(2, 4))))
    wanted = {name: x[2:] if name in stacks else x for name, x in whole.items() if name not in elsewhere}
    torch.testing.assert_close(own, wanted, atol=0, rtol=0)
    assert not any(".layers.0." in key for key in read)
    assert [key.split(".")[5] for key in read if "gate_proj" in key] == ["2", "3"]


def test_a_target_means_experts_only_if_it_fits_no_linear_layer():
    def adapted(*targets):
        model = ModelConfig(path=tiny.model_path("qwen3.5-moe"), lora=LoraConfig(rank=2, targets=list(targets)))
        return {name.partition(".mlp.")[2] for name in load_info(model).adapter.matrices}

    assert adapted("down_proj") == {"shared_expert.down_proj.weight"}
    assert adapted("experts.down_proj") == {"experts.down_proj"}
    assert adapted("gate_up_proj") == {"experts.gate_up_proj"}
    assert adapted("experts") == {"experts.gate_up_proj", "experts.down_proj"} < adapted()
    with pytest.raises(ConfigError, match=r"w1 matches no layer .* experts\.gate_up_proj"):
        adapted("w1")


def test_stop_ids_are_fetched_though_the_cache_has_only_the_configuration(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    published.change_config(
        folder := tiny.save_model(tmp_path / "model"), "generation_config.json", eos_token_id=[2, 9]
    )
    with hub_server.serving(monkeypatch, tmp_path / "cache") as hub:
        files = {name: (tmp_path / "model" / name).read_bytes() for name in sources.files(folder)}
        hub.repositories["me/tiny"] = hub_server.Repository(True, files)
        hf_hub_download("me/tiny", "config.json")
        assert load_info(ModelConfig(path="me/tiny")).stop_ids == {2, 9}
        hub.revisions.clear()
        assert load_info(ModelConfig(path="me/tiny")).stop_ids == {2, 9}
        assert not hub.revisions


def test_unreadable_generation_settings_are_refused(tmp_path):
    tiny.save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 9')
    with pytest.raises(ConfigError, match="generation settings"):
        load_info(ModelConfig(path=str(tmp_path)))


def test_bitsandbytes_cannot_reach_the_hubs_kernels_as_it_is_imported(tmp_path, monkeypatch):
    """It asks only on some processors, so a module that always asks stands in its place."""
    (tmp_path / "kernels.py").write_text("")
    (tmp_path / "bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # So that what was there comes back afterwards.
    del sys.modules["bitsandbytes"]
    before = sys.modules.get("kernels", "absent")
    assert import_bitsandbytes().kernels is None
    assert sys.modules.get("kernels", "absent") is before
