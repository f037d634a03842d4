import json
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, DistilBertConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import tiny
from rl_config import ClusterConfig, ConfigError, ModelConfig
from rl_controller.models import CausalLM, Device, load_info, load_model, load_tokenizer, read_weights


def load(path):
    return load_model(ModelConfig(path=str(path), dtype="float32"), tiny.device())


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("recurrent", {}, "FalconMambaMixer is neither a gated delta net"),
        ("minimax", {"num_local_experts": 4}, "layers of type linear_attention"),
        ("alibi", {}, "can't be replaced"),
    ],
)
def test_a_declined_model_says_why_and_keeps_its_own_attention(tmp_path, caplog, family, changes, reason):
    model = load(tiny.save_model(tmp_path, family, **changes))
    assert reason in model.declined
    assert f"plain path, which is slower and doesn't share prompts: {model.declined}" in caplog.text
    ids = torch.tensor([model.probe_ids(20)])
    logits = model.module(model.tensor(ids)).logits.cpu()
    torch.testing.assert_close(logits, tiny.reference(tmp_path)(ids).logits, atol=1e-4, rtol=0)


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_the_trial(monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    assert "other results" in load(tiny.model_path()).declined


def test_an_unknown_attention_argument_is_declined(monkeypatch):
    forward = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", lambda *args, **kwargs: forward(*args, **kwargs, novelty=3))
    assert "novelty" in load(tiny.model_path()).declined


@pytest.mark.parametrize(("family", "linear"), [("llama", True), ("softcap", False), ("logit-scale", False)])
def test_hidden_states_and_logits_together_are_the_forward_pass(family, linear):
    model, ids = load(tiny.model_path(family)), [[5, 6, 7, 8]]
    assert (model.linear_head is not None) == linear
    wanted = tiny.reference(tiny.model_path(family))(torch.tensor(ids)).logits[0]
    torch.testing.assert_close(model.logits(model.hidden(model.tensor(ids))).cpu(), wanted, atol=1e-4, rtol=0)


def info_of(config, folder):
    config.save_pretrained(folder)
    return load_info(ModelConfig(path=str(folder)))


def test_sizes_that_differ_between_layers_can_be_read(tmp_path):
    info = info_of(AutoConfig.for_model("gemma4_text"), tmp_path)
    assert 0 < info.key_size <= info.query_size


def test_longrope_limits_the_context_to_where_its_frequencies_are_fixed(tmp_path):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "original_max_position_embeddings": 4096}
    config = AutoConfig.for_model(
        "phi3", max_position_embeddings=8192, rope_parameters={"rope_type": "longrope", **factors}
    )
    assert info_of(config, tmp_path).context_length == 4096


def test_a_published_models_parameters_are_counted_from_its_configuration(tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = AutoConfig.for_model("llama", vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
    info = info_of(config, tmp_path)
    assert (info.parameters, info.heads, info.key_heads, info.tied) == (134_515_008, 9, 3, True)
    assert info.outer_parameters == 49153 * 576 == info.parameters - 30 * info.layer_parameters


def test_a_cached_configuration_is_read_without_the_network(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--nobody--tiny", "0" * 40
    shutil.copytree(tiny.model_path(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The network was used."))
    assert load_info(ModelConfig(path="nobody/tiny")) == load(tiny.model_path()).info


@pytest.mark.parametrize(("family", "form"), [("llama", "torch"), ("qwen3-moe", "split"), ("gpt2", "bare")])
def test_weights_read_one_at_a_time_are_those_that_transformers_loads(tmp_path, family, form):
    module = tiny.reference(tiny.model_path(family))
    if form == "torch":
        torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        (module.base_model if form == "bare" else module).save_pretrained(tmp_path, max_shard_size="10KB")
    module.config.save_pretrained(tmp_path)
    weights = dict(read_weights(ModelConfig(path=str(tmp_path))))
    torch.testing.assert_close(weights, dict(module.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"intermediate_size": 50}, "has the shape"), ({"quantization_config": {"quant_method": "gptq"}}, "quantized")],
)
def test_weights_that_do_not_match_their_configuration_are_not_read(tmp_path, change, message):
    file = shutil.copytree(tiny.model_path(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        list(read_weights(ModelConfig(path=str(file.parent))))


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="not causal"):
        load(tiny.save_model(tmp_path, "bert"))


def test_another_kind_of_model_is_refused_before_its_weights_load(tmp_path):
    DistilBertConfig().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="not a causal language model"):
        load_info(ModelConfig(path=str(tmp_path)))


def test_missing_weights_are_not_made_up(tmp_path):
    file = f"{tiny.save_model(tmp_path)}/model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(ConfigError, match=r"lacks 1 of the model's weights, such as model\.norm\.weight"):
        load(tmp_path)


def test_damaged_weights_and_a_missing_tokenizer_are_named(tmp_path):
    tiny.save_model(tmp_path, "qwen2")
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="can't load the weights"):
        load(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="tokenizer"):
        load_tokenizer(ModelConfig(path=str(tmp_path)))


def test_a_models_own_code_runs_only_when_allowed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(ConfigError, match=r"model\.trust_remote_code=true"):
        load_info(ModelConfig(path=str(tmp_path)))


def test_a_module_that_the_caller_built_can_be_wrapped():
    module = AutoModelForCausalLM.from_pretrained(tiny.model_path("gpt2")).train()
    model = CausalLM(module, Device.select(ClusterConfig(device="cpu")))
    assert model.declined is None
    assert not any(layer.training for layer in module.modules())


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"cluster\.device=cuda"):
        Device.select(ClusterConfig(device="cuda"))


def test_threads_follow_the_cpu_quota(monkeypatch, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(4)
    monkeypatch.setattr("rl_controller.models.device.usable_cpus", lambda: 1)
    Device.select()
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(("native", "automatic"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_is_chosen_only_where_it_is_native(native, automatic):
    device = Device(torch.device("cpu"), 2**30, native)
    assert [*map(device.compute_dtype, ["auto", "float32", "bfloat16"])] == [automatic, torch.float32, torch.bfloat16]
