"""What is particular to the `megatron` engine. The contract suite compares it with transformers."""

import dataclasses
import functools
import gc
import itertools
import os
import pickle
import re
import subprocess
import sys
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import ranks
import tiny
from rl_config import ConfigError, EngineConfig, ModelConfig, OptimizerConfig, ParallelConfig
from rl_controller.models import Device, load_info
from rl_controller.models.fast_path.attention import causal_attention
from rl_engines import EngineRegistry
from rl_engines.megatron import MegatronEngine
from rl_engines.megatron.families import rule_for

pytestmark = pytest.mark.megatron

H100 = Device(torch.device("cuda"), 80 * 2**30, True)
RECOMPUTED = {"gradient_checkpointing": True}
QWEN3_8B = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}


def config_of(devices=1, options=None, **parallel):
    return EngineConfig(
        backend="megatron",
        devices=devices,
        parallel=ParallelConfig(**parallel),
        options=options or {},
        optimizer=OptimizerConfig(lr=1e-2),
        max_tokens_per_micro_batch=48,
    )


def build(path, config, dtype="float32", head="language_model", trainable=True):
    return EngineRegistry.new(head, ModelConfig(path=path, dtype=dtype), config, tiny.device(), trainable=trainable)


def info_of(folder, family, **sizes):
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    return load_info(ModelConfig(path=str(folder)))


def loss(outputs, batch):
    return (outputs.logprobs * batch.flat("weight")).sum(), {}


def train(engine, *seeds):
    for seed in seeds:
        engine.forward_backward(
            tiny.uneven_batch(seed).chunk(engine.data_parallel.size)[engine.data_parallel.rank], loss
        )
        engine.optimizer_step()


def expected_logprobs(path, batch):
    model, rows = tiny.reference(path), zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
    return torch.cat([tiny.logprobs(model, p.tolist(), r.tolist()) for p, r in rows]) * batch.flat("loss_mask")


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        (
            "gpt2",
            config_of(),
            "critic.backend=megatron .* gpt2, and there are deepseek_v3, glm4_moe, llama, qwen2, qwen3, qwen3_moe",
        ),
        ("odd-heads", config_of(2, tensor=2), "critic.parallel.tensor=2 must divide the model's 9 attention heads"),
        ("llama", config_of(4, tensor=4), "critic.parallel.tensor=4 must divide the model's 2 key heads"),
        ("llama", config_of(3, tensor=2), "critic.parallel.tensor=2 must divide critic.devices=3"),
        ("llama", config_of(3, pipeline=3), "critic.parallel.pipeline=3 makes more stages than the model's 2 layers"),
        ("llama", config_of(2, {"virtual_pipeline": 2}, pipeline=2), "virtual_pipeline=2 makes more stages"),
        ("llama", config_of(2, {"virtual_pipeline": 2}), "virtual_pipeline=2 needs several stages"),
        ("llama", config_of(1, {"input_format": "sbhd"}), "critic.options.input_format"),
        ("llama", config_of(2, expert=2), "critic.parallel.expert=2 needs a mixture of experts"),
        ("qwen3-moe", config_of(3, expert=3), "critic.parallel.expert=3 must divide the model's 4 experts"),
        ("qwen3-moe", config_of(2, expert=2, pipeline=2), "expert=2 times .*pipeline=2 must divide critic.devices=2"),
    ],
)
def test_layouts_are_refused_with_their_keys_and_values(family, config, message):
    with pytest.raises(ConfigError, match=message):
        MegatronEngine.check(load_info(ModelConfig(path=tiny.model_path(family))), config, "critic")


@pytest.mark.parametrize(
    ("family", "features", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("llama", {"intermediate_size": 33}, "33 feed-forward units"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_attention"),
        ("qwen3_moe", {"use_sliding_window": True}, "sliding_window"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias=True"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads=2 for 128 heads"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts=0"),
        ("glm4_moe", {"intermediate_size": 33}, "33 feed-forward units"),
        ("glm4_moe", {"moe_intermediate_size": 33}, "33 units of shared experts"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused(family, features, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        MegatronEngine.check(info_of(tmp_path, family, num_hidden_layers=2, **features), config_of(2, tensor=2))


def test_a_tied_model_whose_files_hold_two_different_weights_is_refused(tmp_path):
    weights = load_file(file := f"{tiny.save_model(tmp_path)}/model.safetensors")
    save_file({**weights, "lm_head.weight": weights["model.embed_tokens.weight"] + 1}, file, {"format": "pt"})
    with pytest.raises(ranks.RankFailure, match="stores different weights"):
        ranks.run(1, lambda: build(str(tmp_path), config_of()))


def test_planning_needs_no_megatron_and_building_names_the_extra():
    script = f"""
import sys
sys.modules["megatron"] = None
import torch
from rl_config import ConfigError, EngineConfig, ModelConfig
from rl_controller.models import Device, load_info
from rl_engines import EngineRegistry

model, config, device = ModelConfig(path={tiny.model_path()!r}), EngineConfig(backend="megatron"), Device.select()
engine, info = EngineRegistry.get_engine_cls("language_model", "megatron", "cuda"), load_info(model)
engine.check(info, config)
engine.estimate_memory(info, config, device, torch.bfloat16, pass_tokens=8, response_tokens=8)
engine(model, config, device)
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "Install rl-engines[megatron]" in error.splitlines()[-1]


@pytest.mark.parametrize(
    ("family", "sizes", "fitting", "too_few"),
    [
        ("qwen3", QWEN3_8B, config_of(8, tensor=2), config_of(1)),
        ("qwen3_moe", QWEN3_30B, config_of(16, tensor=2, pipeline=2, expert=8), config_of(16, tensor=2)),
        (
            "glm4_moe",
            {"head_dim": 128},
            config_of(32, options=RECOMPUTED, tensor=2, pipeline=2, expert=16),
            config_of(32, expert=4),
        ),
        (
            "deepseek_v3",
            {},
            config_of(256, options=RECOMPUTED, tensor=2, pipeline=8, expert=32),
            config_of(256, pipeline=2, expert=32),
        ),
    ],
)
def test_large_models_fit_the_usual_layouts_and_not_smaller_ones(family, sizes, fitting, too_few, tmp_path):
    info = info_of(tmp_path, family, **sizes)

    def estimate(config):
        config = dataclasses.replace(config, max_tokens_per_micro_batch=None)
        MegatronEngine.check(info, config)
        return MegatronEngine.estimate_memory(
            info, config, H100, torch.bfloat16, pass_tokens=16384, response_tokens=8192
        )

    def total(memory):
        return memory.weights + memory.gradients + memory.optimizer + memory.activations

    assert total(estimate(fitting)) < H100.memory_bytes < total(estimate(too_few))
    assert estimate(fitting).max_tokens_per_micro_batch >= 2048
    stages = fitting.parallel.pipeline
    largest = -(-info.layers // stages) * info.layer_parameters + info.outer_parameters // min(stages, 2)
    assert estimate(fitting).optimizer * fitting.devices / stages == pytest.approx(8 * largest, rel=0.01)


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek"])
def test_the_estimate_of_the_state_is_what_a_rank_holds(family):
    path, config = tiny.model_path(family), config_of(4, tensor=2, expert=2)

    def held():
        engine = build(path, config, "bfloat16")
        train(engine, 0)
        engine.offload(weights=True, optimizer=True)
        return [sum(x.nbytes() for x in stash._copies.values()) for stash in (engine._stash, engine._optimizer._stash)]

    info = load_info(ModelConfig(path=path))
    memory = MegatronEngine.estimate_memory(info, config, H100, torch.bfloat16, pass_tokens=1, response_tokens=1)
    mean = torch.tensor(ranks.run(4, held), dtype=torch.float32).mean(0).tolist()
    # Megatron aligns each parameter, which shows in a model this small.
    assert mean == pytest.approx([memory.weights, memory.optimizer], rel=0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_run_equals_an_unbroken_one_exactly(dtype, tmp_path):
    path, config = tiny.model_path("qwen3-moe"), config_of(2, expert=2)

    def check():
        unbroken, resumed = build(path, config, dtype), build(path, config, dtype)
        train(unbroken, 0, 1)
        unbroken.save(tmp_path)
        resumed.load(tmp_path)
        for engine in (unbroken, resumed):
            train(engine, 2, 3)
        torch.testing.assert_close(dict(resumed.named_weights()), dict(unbroken.named_weights()), atol=0, rtol=0)

    ranks.run(2, check)


def test_gradients_are_summed_once_in_a_call_and_while_its_last_backward_pass_runs(monkeypatch):
    from megatron.core.distributed import param_and_grad_buffer

    from rl_engines.megatron import optimizer

    path, events, reduce = tiny.model_path(), [], param_and_grad_buffer.dist_reduce_scatter_func
    small = functools.partial(optimizer.DistributedDataParallelConfig, bucket_size=1000)
    monkeypatch.setattr(optimizer, "DistributedDataParallelConfig", small)
    monkeypatch.setattr(
        param_and_grad_buffer, "dist_reduce_scatter_func", lambda *a, **k: events.append("sum") or reduce(*a, **k)
    )

    def check():
        engine = build(path, config_of(2))
        train(engine, 0)  # In the first step, Megatron counts how often each parameter gets a gradient.
        events.clear()
        engine._model.stages[0].embedding.word_embeddings.weight.register_hook(lambda _: events.append("end"))
        train(engine, 1)
        return "".join(event[0] for event in events), len(engine._optimizer._stages[0].bucket_groups)

    for order, buckets in ranks.run(2, check):
        assert re.fullmatch("e+s{2,}es", order)
        assert order.count("s") == buckets


def test_a_ranks_tensors_can_be_read_without_megatron():
    assert "megatron.core" in sys.modules
    assert b"megatron" not in pickle.dumps(torch.zeros(0))


def test_one_device_needs_no_launcher_and_leaves_its_process_alone(capfd):
    path, batch = tiny.model_path("qwen3-moe"), tiny.uneven_batch(0)

    def check():
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"):
            del os.environ[name]

        def process():
            functions = torch.zeros, torch.tensor, torch.cuda.current_device, torch.Tensor.cuda, torch.Tensor.type
            return functions, torch.get_rng_state().tolist(), psutil.Process().net_connections()

        before = process()
        warnings.simplefilter("error")
        for _ in range(2):
            actor, reference = (
                build(path, config_of(1, {"gradient_checkpointing": True}), trainable=x) for x in (1, 0)
            )
            critic = build(path, config_of(), head="value_model")
            train(actor, 0)
            assert critic.forward(batch).values.any()
            logprobs = [engine.forward(batch).logprobs for engine in (actor, reference)]
            assert not torch.allclose(*logprobs, atol=1e-2)
        assert process() == before
        assert not torch._dynamo.utils.counters["frames"]
        return logprobs[1]

    capfd.readouterr()
    [actual] = ranks.run(1, check)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(actual, expected_logprobs(path, batch), atol=1e-4, rtol=0)


def test_another_layout_is_refused_until_the_first_is_dropped():
    path, batch = tiny.model_path(), tiny.uneven_batch(0)

    def check():
        actor = build(path, config_of(2, tensor=2))
        with pytest.raises(ConfigError, match=r"critic\.parallel must equal actor\.parallel"):
            build(path, config_of(2, pipeline=2), head="value_model")
        del actor
        gc.collect()
        return build(path, config_of(2, pipeline=2)).forward(batch).logprobs

    torch.testing.assert_close(ranks.run(2, check)[0], expected_logprobs(path, batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("input_format", ["thd", "bshd"])
def test_tokens_are_laid_out_as_ring_attention_expects(input_format):
    """Transformer Engine needs a GPU. Plain attention reads its layout here, after Megatron's RoPE has."""
    path, batch = tiny.model_path("five-layers"), tiny.uneven_batch(0)

    def attend(query, key, value, mask, packed_seq_params, **_):
        shape, whole = query.shape, []
        bounds = packed_seq_params.cu_seqlens_q.tolist() if packed_seq_params else [0, 2 * len(query)]
        runs = [torch.arange(*pair).chunk(4) for pair in itertools.pairwise(bounds)]
        held = [torch.cat([own[at] for own in runs for at in (rank, 3 - rank)]) for rank in range(2)]
        for part in (query, key, value):
            dist.all_gather(parts := list(part.new_empty(2, *part.shape)), part.contiguous())
            whole.append(torch.cat(parts).flatten(1, -2)[torch.cat(held).argsort()])
        outputs = [causal_attention(*(x[a:b] for x in whole), shape[-1] ** -0.5) for a, b in itertools.pairwise(bounds)]
        return torch.cat(outputs)[held[dist.get_rank()]].reshape(*shape[:-2], -1)

    def check():
        engine = build(path, config_of(2, {"input_format": input_format, "transformer_engine": False}, sequence=2))
        engine._model.layout = dataclasses.replace(engine._model.layout, ring=True)
        for layer in engine._model.stages[0].decoder.layers:
            layer.self_attention.core_attention.forward = attend
        return engine.forward(batch).logprobs

    torch.testing.assert_close(ranks.run(2, check)[0], expected_logprobs(path, batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
        ("mlp.experts.linear_fc1.weight12", "mlp.experts.linear_fc1.weight"),
        ("mlp.experts.linear_fc2.weight0", "mlp.experts.linear_fc2.weight"),
    ],
)
def test_transformer_engines_names_mean_the_same_weights(fused, plain):
    assert rule_for(f"decoder.layers.1.{fused}", 4) == rule_for(f"decoder.layers.5.{plain}", 0)
