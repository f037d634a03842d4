"""What is particular to the `veomni` backend. The contract suite compares it with transformers."""

import importlib
import os
import random
import socket
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers.loss.loss_utils import LOSS_MAPPING

import ranks
import tiny
from rl_config import ConfigError, EngineConfig, ModelConfig, OptimizerConfig, ParallelConfig
from rl_controller.models import load_info
from rl_engines import EngineRegistry
from rl_engines.veomni import VeOmniEngine

pytestmark = pytest.mark.veomni

LANGUAGE, VALUE = "language_model", "value_model"


def config(devices=1, parallel=None, **settings):
    layout, optimizer = ParallelConfig(**parallel or {}), OptimizerConfig(lr=1e-2)
    return EngineConfig(backend="veomni", devices=devices, parallel=layout, optimizer=optimizer, **settings)


def build(path, settings, head=LANGUAGE, dtype="float32", trainable=True, memory_gib=None):
    model = ModelConfig(path=path, dtype=dtype)
    return EngineRegistry.new(head, model, settings, tiny.device(memory_gib), trainable=trainable)


def share(engine, batch):
    return batch.chunk(engine.data_parallel.size)[engine.data_parallel.rank]


def loss(outputs, batch):
    return (outputs.logprobs * batch.flat("weight")).sum(), {}


def expected(model, batch):
    rows = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
    return torch.cat([tiny.logprobs(model, p.tolist(), r.tolist()) for p, r in rows]) * batch.flat("loss_mask")


def assert_gradients(engine, path, batch):
    engine.forward_backward(share(engine, batch), loss)
    model = tiny.reference(path)
    (expected(model, batch) * batch.flat("weight")).sum().backward()
    for name, actual in engine.named_gradients():
        wanted = model.get_parameter(name).grad
        assert (actual.cpu() - wanted).abs().max() <= 1e-4 * max(wanted.abs().max(), 0.1), name


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", config(), "critic.backend=veomni can't run this model: its model_type is gpt2"),
        ("llama", config(2, {"tensor": 2}), "critic.parallel.tensor=2 is not available with critic.backend=veomni"),
        ("llama", config(2, {"pipeline": 2}), "critic.parallel.pipeline=2 is not available with critic.backend=veomni"),
        ("odd-heads", config(2, {"sequence": 2}), "sequence=2 must divide the model's 9 attention heads"),
        ("llama", config(3, {"sequence": 2}), "sequence=2 must divide critic.devices=3"),
        ("llama", config(2, {"expert": 2}), "expert=2 needs a mixture-of-experts model"),
        ("qwen3-moe", config(3, {"expert": 3}), "expert=3 must divide the model's 4 experts"),
        ("qwen3-moe", config(2, {"expert": 4}), "expert=4 must divide critic.devices=2"),
        ("qwen3-moe", config(4, {"expert": 4}, options={"shard_devices": 2}), "divide critic.options.shard_devices=2"),
        ("qwen3-moe", config(6, {"expert": 2}), "over 3 devices, which must divide the 32 and 32 rows"),
        ("llama", config(8, {"sequence": 2}, micro_batch_size=3), "micro_batch_size=3 .* 4 with critic.devices=8"),
        ("llama", config(options={"recompute": True}), "critic.options.recompute"),
    ],
)
def test_a_layout_that_cant_run_is_refused(family, settings, message):
    with pytest.raises(ConfigError, match=message):
        VeOmniEngine.check(load_info(ModelConfig(path=tiny.model_path(family))), settings, "critic")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_attention"),
        ({"num_attention_heads": 6, "num_key_value_heads": 3}, "a multiple of its 3 key heads"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
    ],
)
def test_a_known_family_is_refused_for_a_feature_that_veomni_would_get_wrong(tmp_path, changes, message):
    info = load_info(ModelConfig(path=tiny.save_model(tmp_path, "qwen3", **changes)))
    with pytest.raises(ConfigError, match=message):
        VeOmniEngine.check(info, config(2, {"sequence": 2}))


def test_planning_and_export_need_no_veomni_and_building_says_what_to_install(tmp_path):
    model = ModelConfig(path=tiny.model_path("qwen3-moe"))

    def check():
        EngineRegistry.new(LANGUAGE, model, EngineConfig(), tiny.device()).save(tmp_path / "checkpoint")
        for name in [name for name in sys.modules if name.startswith(("veomni", "rl_engines.veomni"))]:
            del sys.modules[name]
        sys.modules["veomni"] = None
        importlib.import_module("rl_engines.veomni")
        engine, info = EngineRegistry.get_engine_cls(LANGUAGE, "veomni", "npu"), load_info(model)
        engine.check(info, config(8, {"sequence": 2, "expert": 4}, micro_batch_size=4))
        whole, divided = (
            engine.estimate_memory(info, layout, tiny.device(), torch.bfloat16, pass_tokens=99, response_tokens=9)
            for layout in (config(4), config(4, {"expert": 4}))
        )
        # Three layers are gathered at a time, each without three of its four experts.
        assert whole.weights - divided.weights == 3 * 3 * (3 * 32 * 16) * torch.bfloat16.itemsize
        assert whole.optimizer == divided.optimizer
        engine.export_checkpoint(model, tmp_path / "checkpoint", tmp_path / "model")
        assert (tmp_path / "model" / "model.safetensors").exists()
        with pytest.raises(ConfigError, match=r"critic.backend=veomni needs veomni.*rl-engines\[veomni\]"):
            build(model.path, config(), VALUE)

    ranks.run(1, check)


def test_three_roles_run_inline_in_silence_and_leave_transformers_as_it_was(capfd):
    path, batch = tiny.model_path(), tiny.uneven_batch(0)

    def check():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "HF_HUB_OFFLINE"):
            os.environ.pop(name, None)
        contacted, ids = [], torch.tensor([[3, 4, 5, 6]])

        def record(*arguments):
            contacted.append(arguments)
            raise OSError("The test allows no connection.")

        socket.getaddrinfo = socket.socket.connect = record
        sockets, losses = psutil.Process().net_connections(), dict(LOSS_MAPPING)
        before = tiny.reference(path)(ids, labels=ids)

        actor, frozen = (build(path, config(), trainable=trainable) for trainable in (True, False))
        critic = build(path, config(), VALUE)
        actor.forward_backward(batch, loss)
        critic.forward_backward(batch, lambda outputs, _: (outputs.values.sum(), {}))
        assert min(actor.optimizer_step(), critic.optimizer_step()) > 0
        torch.testing.assert_close(frozen.forward(batch).logprobs, expected(tiny.reference(path), batch))

        assert actor.model is None
        assert type(actor._weights.model.module).__module__.startswith("veomni.")
        after = tiny.reference(path)(ids, labels=ids)
        torch.testing.assert_close((after.loss, after.logits), (before.loss, before.logits), atol=0, rtol=0)
        assert losses == LOSS_MAPPING
        assert not dist.is_initialized()
        assert not contacted
        assert "wandb" not in sys.modules
        assert {x.laddr for x in psutil.Process().net_connections()} <= {x.laddr for x in sockets}
        sys.modules["veomni"].logger.error("An error is still shown.")
        sys.stdout.flush()

    ranks.run(1, check)
    printed = capfd.readouterr()
    assert not printed.out
    # The lines with "%|" are transformers' progress bars.
    assert [line for line in printed.err.splitlines() if line and "%|" not in line] == ["An error is still shown."]


def test_a_models_settings_are_followed_but_not_its_dropout_or_auxiliary_loss(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    changes = {"attention_dropout": 0.5, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    changes |= {"norm_topk_prob": True, "mlp_only_layers": [0], "tie_word_embeddings": True, "rope_parameters": rope}
    path = tiny.save_model(tmp_path, "qwen3-moe", **changes)

    def check():
        # Engines with different layouts also share a process, although VeOmni's parallel state is global.
        for engine in [build(path, config(2, layout)) for layout in ({"sequence": 2}, {"expert": 2})]:
            assert_gradients(engine, path, tiny.uneven_batch(0))

    ranks.run(2, check)


def test_ranks_that_divide_the_experts_recompute_together_even_if_one_is_sent_no_token(tmp_path):
    path, rng = tiny.save_model(tmp_path, "qwen3-moe", max_position_embeddings=512), random.Random(0)
    weights = load_file(tmp_path / "model.safetensors")
    # The first layer's router sees a large constant in its first input, and sends all tokens to experts 0 and 1.
    weights["model.embed_tokens.weight"][:, 0] = 20
    weights["model.layers.0.mlp.gate.weight"][:2, 0] = 3
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    batch = tiny.weighted_batch([([5], tiny.random_ids(rng, 300, 300)), ([5], [6, 7])], rng)

    def check():
        engine = build(path, config(2, {"expert": 2}), memory_gib=1e-4)
        assert [engine._footprint.recomputes(tokens) for tokens in (300, 2)] == [True, False]
        assert_gradients(engine, path, batch)
        assert not dict(engine.named_gradients())["model.layers.0.mlp.experts.down_proj"][2:].any()

    ranks.run(2, check, seconds=45)


def test_position_ids_stay_whole_for_a_model_that_is_declared_to_slice_them():
    path, batch = tiny.model_path(), tiny.uneven_batch(0)

    def slice_positions(_, arguments, keywords):
        return arguments, keywords | {"position_ids": keywords["position_ids"].chunk(2, -1)[dist.get_rank()]}

    def check():
        engine = build(path, config(2, {"sequence": 2}))
        engine.position_ids_sliced_by = "model"
        engine._weights.model.module.register_forward_pre_hook(slice_positions, with_kwargs=True)
        assert_gradients(engine, path, batch)

    ranks.run(2, check)


@pytest.mark.parametrize("settings", [config(), config(2, {"expert": 2, "sequence": 2})], ids=["whole", "divided"])
def test_a_resumed_run_equals_an_unbroken_one_exactly(settings, tmp_path):
    path = tiny.model_path("qwen3-moe")

    def train(engine, seed):
        engine.forward_backward(share(engine, tiny.uneven_batch(seed)), loss)
        return engine.optimizer_step()

    def check():
        unbroken, resumed = (build(path, settings, dtype="bfloat16") for _ in range(2))
        train(unbroken, 1)
        unbroken.save(tmp_path)
        resumed.load(tmp_path)
        assert train(resumed, 2) == train(unbroken, 2)
        torch.testing.assert_close(dict(resumed.named_weights()), dict(unbroken.named_weights()), atol=0, rtol=0)

    ranks.run(settings.devices, check)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_weight_that_the_files_lack_is_not_made_up(devices, tmp_path):
    path = tiny.save_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    def check():
        with pytest.raises(ConfigError, match=r"lacks 1 of the model's weights, such as model\.norm\.weight"):
            build(path, config(devices))

    ranks.run(devices, check)
