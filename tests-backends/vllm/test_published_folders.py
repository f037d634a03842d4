"""vLLM holds the model that an engine would, also of a wrapper, an FP8 folder and an adapter."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import published
import tiny
from new_weights import gap
from rl_config import ConfigError, ModelConfig, ParallelConfig, Serving
from rl_controller.models import load_module
from rl_controller.ray import start_ray
from rl_controller.transport import HandoffSender
from rl_rollout.vllm.families import implied_settings
from vllm_replica import replica

PROMPT = list(range(3, 20))


@pytest.fixture(scope="module", autouse=True)
def on_ray():
    with start_ray():
        yield


def assert_starts_as_and_follows(path, expected):
    with replica(str(path), max_tokens=64) as running:
        assert gap(expected, PROMPT, running.sample(PROMPT, 3)) < 1e-4
        model = load_module(ModelConfig(path=str(path)), torch.device("cpu"), torch.float32).requires_grad_(False)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
        running.connect(HandoffSender(tiny.device().place))
        assert running.sync(model.named_parameters(), 1) is None
        samples = running.sample(PROMPT, 3)
        assert gap(model, PROMPT, samples) < 1e-4 < 0.1 < gap(expected, PROMPT, samples)


@pytest.mark.variant
def test_an_adapter_for_a_wrapper_in_fp8_whose_keys_differ_from_the_trained_names(tmp_path):
    """One engine for all three, since each start takes long."""
    plain = published.save_wrapper(tmp_path / "plain", "mistral3")
    base = published.save_fp8(plain, tmp_path / "base")
    targets = r".*language_model.*q_proj"
    expected = published.save_adapter(plain, tmp_path / "adapter", AutoModelForImageTextToText, target_modules=targets)
    published.change_config(tmp_path / "adapter", "adapter_config.json", base_model_name_or_path=base)
    assert_starts_as_and_follows(tmp_path / "adapter", expected)


def test_a_setting_that_vllm_would_ignore_is_refused(tmp_path):
    model = ModelConfig(path=tiny.save_model(tmp_path, "deepseek", rope_interleave=False))
    with pytest.raises(ConfigError, match=r"rope_interleave=False.*rollout\.backend=local"):
        implied_settings(Serving(backend="vllm", model=model, parallel=ParallelConfig(), options={}))
