"""Combinations with 4 bits, or with masters in host memory, that can't work are refused as the config loads."""

import pytest

from rl_config import ConfigError, critic_settings, load_config, sampler_of

NF4 = "model.quantization=nf4 model.lora.rank=4"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.quantization=nf4", r"model\.quantization=nf4 needs a model\.lora\.rank"),
        ("model.quantization=int8", r'model\.quantization must be "nf4" or null'),
        (f"{NF4} actor.backend=megatron", r"model\.quantization=nf4 is not available with actor\.backend=megatron"),
        (f"{NF4} actor.backend=veomni", r"model\.quantization=nf4 is not available with actor\.backend=veomni"),
        (f"{NF4} actor.devices=2", r"model\.quantization=nf4 .* actor\.devices=2"),
        (f"{NF4} actor.offload_weights=true", r"model\.quantization=nf4 .* actor\.offload_weights"),
        (f"{NF4} rollout.backend=vllm", r"model\.quantization=nf4 needs rollout\.backend=local"),
        (f"{NF4} rollout.backend=external", r"model\.quantization=nf4 needs rollout\.backend=local"),
        (f"{NF4} cluster.colocate=false", r"model\.quantization=nf4 .* cluster\.colocate=false"),
        (f"{NF4} rollout.devices=2", r"model\.quantization=nf4 .* rollout\.devices=2"),
        (
            f"{NF4} algorithm.name=ppo critic.model.lora.rank=0",
            r"critic\.model\.quantization=nf4 needs a critic\.model",
        ),
        ("actor.offload_optimizer=always actor.backend=megatron", r"=always is not available with actor\.backend"),
        (
            "actor.offload_optimizer=always algorithm.name=ppo critic.backend=veomni",
            r"critic\.offload_optimizer=always",
        ),
        ("actor.offload_optimizer=never", r'true or false or "always"'),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, overrides.split())


def test_auto_chooses_the_sampler_that_shares_the_4_bits_even_where_it_would_choose_vllm(monkeypatch):
    monkeypatch.setattr("rl_config.serving.find_spec", lambda name: True)
    assert sampler_of(load_config(None, ["cluster.device=cuda"])).backend == "vllm"
    assert sampler_of(load_config(None, ["cluster.device=cuda", *NF4.split()])).backend == "local"


def test_sampling_alone_needs_no_adapter_and_a_critic_may_train_all_its_weights():
    assert load_config(None, ["model.quantization=nf4", "trainer.mode=rollout_only"]).model.quantization == "nf4"
    whole = ["algorithm.name=ppo", "critic.model={quantization: null, lora: {rank: 0}}"]
    assert critic_settings(load_config(None, [*NF4.split(), *whole]))[0].quantization is None
