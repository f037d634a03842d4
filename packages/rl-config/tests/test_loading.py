import re
from dataclasses import dataclass, field

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_config import (
    Config,
    ConfigError,
    FsdpOptions,
    ModelConfig,
    RewardFunctionConfig,
    load_config,
    parse_options,
    require,
    to_yaml,
)
from rl_config.critic import critic_settings
from rl_config.keys import lookup

CONTRACT = """
model:     {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: auto, lora: {rank: 0}}
data:      {train: [a.jsonl], val: [], prompt_key: null, answer_key: null,
            system_prompt: null, max_prompt_tokens: 1024, shuffle: true,
            chat_template: auto}
reward:
  functions: [gsm8k, {name: "my_rewards.py:score", weight: 0.5, kwargs: {}}]
  models: []
  timeout_seconds: 30
rollout:   {backend: auto, samples_per_prompt: 8, max_new_tokens: 256, temperature: 1.0,
            devices: null, parallel: {tensor: 1, pipeline: 1, data: 1},
            memory_fraction: null, options: {}, urls: [], tools: [], max_turns: 8}
algorithm: {name: grpo, updates_per_step: 1, kl_coef: 0.0, max_staleness: 0, teacher: null}
actor:     {backend: fsdp, devices: 1, max_tokens_per_micro_batch: null,
            parallel: {tensor: 1, pipeline: 1, sequence: 1, expert: 1}, options: {},
            optimizer: {lr: 1.0e-6, weight_decay: 0.0, warmup_steps: 0}}
critic:    {warmup_steps: 0}
cluster:   {executor: auto, address: null, devices_per_node: null, colocate: true,
            device: auto, device_memory_gib: null}
trainer:   {output_dir: runs/NAME, steps: 100, prompts_per_step: 8, seed: 0,
            eval_every: 0, save_every: 0, keep_checkpoints: 2,
            mode: full, replay: null}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        file = tmp_path / "a.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file, overrides)

    return load


def refusal(function, *arguments):
    with pytest.raises(ConfigError) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_every_key_of_the_public_surface_loads(load, tmp_path):
    config = load(CONTRACT)
    assert config.model.path == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert config.reward.functions == [
        RewardFunctionConfig(name="gsm8k"),
        RewardFunctionConfig(name=f"{tmp_path}/my_rewards.py:score", weight=0.5),
    ]
    assert (config.rollout, config.actor, config.cluster) == (Config().rollout, Config().actor, Config().cluster)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "model:\nactor:\n  options:\n  optimizer:\n"])
def test_empty_files_and_sections_give_the_defaults(load, text):
    config = load(text)
    config.trainer.output_dir = None
    assert config == Config()


@pytest.mark.parametrize("number", ["1e-5", "1E-5", "1.0e-5", "0.00001", "1e-05"])
def test_a_windows_file_with_any_spelling_of_a_float(load, number):
    assert load(f"\ufeffactor:\r\n  optimizer:\r\n    lr: {number}\r\n").actor.optimizer.lr == 1e-5
    assert load("", f"actor.optimizer.lr={number}").actor.optimizer.lr == 1e-5


def test_single_items_stand_for_lists(load, tmp_path):
    config = load("data: {train: a.jsonl}\nreward: {functions: {name: math, weight: 2}}")
    assert config.data.train == [str(tmp_path / "a.jsonl")]
    assert config.reward.functions == [RewardFunctionConfig(name="math", weight=2.0)]


def test_yaml_anchors_merge(load):
    config = load("reward:\n  functions:\n  - &a {name: math, weight: 2}\n  - {<<: *a, name: gsm8k}")
    assert config.reward.functions[1] == RewardFunctionConfig(name="gsm8k", weight=2.0)


def test_interpolation_sees_defaults_overrides_and_the_environment(load, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    text = """
    data: {system_prompt: '${trainer.seed} of ${rollout.samples_per_prompt}, \\${x}'}
    trainer: {steps: '${oc.decode:${oc.env:STEPS}}'}
    """
    config = load(text, "trainer.seed=3")
    assert (config.data.system_prompt, config.trainer.steps) == ("3 of 8, ${x}", 7)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("model:\n  path: a\n dtype: auto", r"a\.yaml, line 3: not valid YAML"),
        ("model:\n\tpath: a", r"a\.yaml, line 2: not valid YAML"),
        ("trainer:\n  steps: 1\n  steps: 2", r"a\.yaml, line 3: trainer\.steps is given twice, first on line 2"),
        ("data: {}\ndata: {}", "line 2: data is given twice"),
        ("trainer:\n  steps: 010", r'trainer\.steps must be a whole number, not "010".* leading zeros'),
        ("- a", r"a\.yaml must hold sections"),
        ("model: \0", r"a\.yaml is not valid YAML"),
        ("model: &a {lora: *a}", r"a\.yaml.* not valid YAML"),
        ("model: {path: модель}".encode("cp1251"), r"a\.yaml, line 1: not UTF-8"),
        ("trainr: {steps: 1}", r"Unknown key trainr\. Did you mean trainer\?"),
        ("training: {steps: 1}", r"Unknown key training\. Did you mean trainer\?"),
        ("actor: {lr: 1}", r"Unknown key actor\.lr\. Did you mean actor\.optimizer\.lr\?"),
        ("trainer.steps: 1", r"Write trainer\.steps as nested sections"),
        ("reward: {functions: [a, {name: b, wieght: 1}]}", r"1\.wieght\. Did you mean reward\.functions\.1\.weight"),
        ("reward: {functions: [{weight: 1}]}", r"reward\.functions\.0\.name is required"),
        ("model: gpt2", 'model must be a mapping, not "gpt2"'),
        ("data: {answer_key: no}", r"data\.answer_key must be text or null, not false\. Put it in quotes"),
        ("data: {train: [a.jsonl, 3]}", r"data\.train\.1 must be text"),
        ("data: {system_prompt: '${nowhere}'}", r"data\.system_prompt can't be resolved.*nowhere"),
        ("data: {system_prompt: 'a ${'}", r"data\.system_prompt can't be resolved.*literal"),
        ("data: {train: '${data.val}', val: '${data.train}'}", r"data\.train can't be resolved"),
    ],
)
def test_mistakes_in_a_file(load, content, expected):
    assert re.search(expected, refusal(load, content))


def test_a_file_that_cannot_be_read(tmp_path):
    assert f"{tmp_path}/none.yaml: No such file" in refusal(load_config, tmp_path / "none.yaml")
    assert f"{tmp_path}: Is a directory" in refusal(load_config, tmp_path)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.system_prompt=Answer: briefly # no = signs", "Answer: briefly # no = signs"),
        ("data.system_prompt=[be brief]", "[be brief]"),
        ('data.system_prompt="Yes" or "no"', '"Yes" or "no"'),
        ('data.system_prompt="a": "b"', '"a": "b"'),
        ('data.system_prompt="a" # "b"', '"a" # "b"'),
        ("data.system_prompt=???", "???"),
        ("data.system_prompt=null", None),
        ("data.system_prompt='null'", "null"),
        ('data.system_prompt="a\\nb"', "a\nb"),
        ("data.prompt_key=007", "007"),
        ("data.prompt_key=no", "no"),
        ("data.chat_template=false", False),
        ("data.chat_template=auto", "auto"),
        ("data.shuffle=False", False),
        ("data.val=", []),
        ("data.val=[]", []),
        ("data.val=a/b:main:test[:200]", ["a/b:main:test[:200]"]),
        ("trainer.seed=010", 10),
        ("trainer.steps=1e3", 1000),
        ("rollout.temperature=2", 2.0),
        ("algorithm.dual_clip=null", None),
        ("actor.options={head_chunk_tokens: 4}", {"head_chunk_tokens": 4}),
    ],
)
def test_override_values(override, expected):
    assert repr(lookup(load_config(None, [override]), override.partition("=")[0])) == repr(expected)


def test_the_last_override_wins_and_sections_merge(load):
    config = load("trainer: {seed: 5}", "trainer.steps=oops", "trainer.steps=2", "trainer={steps: 3, save_every: 1}")
    assert (config.trainer.seed, config.trainer.steps, config.trainer.save_every) == (5, 3, 1)


def test_overrides_reach_into_lists(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(
        "reward: {functions: math}",
        "reward.functions=[regex,my.py:score]",
        "reward.functions.1.weight=2",
        r"reward.functions[0].kwargs.pattern=#### (\d+): ok",
        "reward.functions.0.kwargs.limits.low=1e-3",
    )
    assert config.reward.functions == [
        RewardFunctionConfig(name="regex", kwargs={"pattern": r"#### (\d+): ok", "limits": {"low": 0.001}}),
        RewardFunctionConfig(name=f"{tmp_path}/my.py:score", weight=2.0),
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.steps", "not of the form key=value"),
        ("=3", "not of the form key=value"),
        ("trainer..steps=3", "not of the form key=value"),
        ("trainer.stpes=3", "Unknown key trainer.stpes. Did you mean trainer.steps?"),
        ("trainr.steps=3", "Did you mean trainer.steps?"),
        ("actor.lr=1", "Did you mean actor.optimizer.lr?"),
        ("actor.optimizer.learning_rate=1", "Did you mean actor.optimizer.lr?"),
        ("actor.gradient_checkpointing=true", "Did you mean actor.options.gradient_checkpointing?"),
        ("model.name=gpt2", "model has: path, dtype"),
        ("trainer.steps.x=1", "trainer.steps is a whole number and has no keys"),
        ("reward.functions.weight=1", "reward.functions is a list"),
        ("reward.functions.0.weight=1", "reward.functions has 0 item(s)"),
        ("data.train=[a.jsonl", "data.train=[a.jsonl is not valid YAML"),
        ("trainer.steps=true", "trainer.steps must be a whole number, not true"),
        ("trainer.steps=2.5", "trainer.steps must be a whole number, not 2.5"),
        ("trainer.steps=", "trainer.steps must be a whole number, not null"),
        ("trainer.steps=0", "trainer.steps must be at least 1, not 0"),
        ("rollout.temperature=true", "rollout.temperature must be a number"),
        ("rollout.temperature=.nan", "rollout.temperature must be a number"),
        ("rollout.temperature=.inf", "rollout.temperature must be a number"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.top_p=1.5", "rollout.top_p must be above 0 and at most 1, not 1.5"),
        ("actor.optimizer.beta1=1", "below 1"),
        ("data.shuffle=1", "data.shuffle must be true or false, not 1"),
        ("data.chat_template=1", "data.chat_template must be"),
        ("model.dtype=float16", 'model.dtype must be "auto" or "float32" or "bfloat16", not "float16"'),
        ("rollout.samples_per_prompt=1", "grpo compares the samples of one prompt"),
        ("algorithm.updates_per_step=3", "algorithm.updates_per_step=3 must divide trainer.prompts_per_step=8"),
        ("actor.options.head_chunk=1", "Did you mean actor.options.head_chunk_tokens?"),
        ("rollout.options.max_sequences=0", "rollout.options.max_sequences must be at least 1"),
        ("actor.backend=nothing", "actor.backend=nothing is not available. Installed backends: "),
    ],
)
def test_mistakes_in_an_override(override, expected):
    assert expected in refusal(load_config, None, [override])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "actor.devices=3 actor.parallel.sequence=2",
            "actor.parallel.sequence=2 must divide actor.devices=3",
        ),
        ("rollout.devices=3 rollout.parallel.tensor=2", "rollout.devices=3 doesn't divide into replicas of 2"),
        (
            "rollout.backend=local rollout.devices=2 rollout.parallel.tensor=2",
            "rollout.parallel.tensor=2: the local backend",
        ),
        ("actor.devices=2 actor.parallel.data=2", "actor.parallel.data=2 can't be set"),
        ("actor.micro_batch_size=2 actor.max_tokens_per_micro_batch=99", "only one of"),
        ("critic.warmup_steps=1", "critic.warmup_steps is only for algorithm.name=ppo"),
        ("algorithm.gamma=0.9", "algorithm.gamma is only for ppo and reinforce_pp"),
        ("algorithm.kl_target=0.1 algorithm.kl_coef=0.1", "algorithm.kl_target needs algorithm.kl_in=reward"),
        ("algorithm.name=ppo critic.devices=2", "critic.devices=2 must equal actor.devices=1"),
        ("algorithm.name=ppo critic.optimizer.rl=1", "Unknown key critic.optimizer.rl"),
        ("algorithm.name=ppo critic.optimizer.lr=-1", "critic.optimizer.lr must be at least 0"),
        ("algorithm.name=ppo critic.options.head_chunk=1", "critic.options.head_chunk_tokens"),
        ("algorithm.name=ppo critic.parallel.sequence=2", "critic.parallel.sequence=2 must divide"),
        ("rollout.urls=server", "rollout.urls is only for rollout.backend=external"),
        ("algorithm.name=rloo rollout.samples_per_prompt=1", "algorithm.name=rloo compares the samples"),
        ("algorithm.name=ppo algorithm.resample_rounds=2 rollout.samples_per_prompt=1", "resample_rounds=2 compares"),
        ("algorithm.name=gspo algorithm.dual_clip=3", "algorithm.dual_clip has no place in algorithm.name=gspo"),
        ("algorithm.advantage=grp", "algorithm.advantage=grp is unknown"),
        ("algorithm.kl_estimator=k2", "algorithm.kl_estimator needs an algorithm.kl_coef"),
        ("algorithm.max_staleness=1 rollout.top_p=0.9", "max_staleness=1 weighs tokens by the sampler's"),
        ('algorithm.gap_masks={"low":0.5}', "algorithm.gap_masks.0.high is required"),
        ('algorithm.gap_masks={"high":0.5}', "algorithm.gap_masks.0.high=0.5 must be above a ratio of 1"),
        ('algorithm.gap_masks={"high":2,"low":1}', "algorithm.gap_masks.0.low=1.0 must be below"),
        ('algorithm.gap_masks={"high":0.5,"low":2}', "Swap them"),
        ('algorithm.gap_masks={"measure":"k3","high":2,"low":0}', "low is only for"),
        ("algorithm.routing_replay=sampler rollout.backend=external", "rollout.backend=external doesn't return"),
        (
            "algorithm.routing_replay=sampler rollout.devices=2 rollout.parallel.pipeline=2",
            "rollout.parallel.pipeline=2 is not available with algorithm.routing_replay=sampler",
        ),
        (
            "algorithm.routing_replay=sampler rollout.backend=vllm rollout.options.enable_prefix_caching=false",
            "rollout.options.enable_prefix_caching=false is not available",
        ),
        ("model.lora.targets=q_proj", "model.lora.targets needs a model.lora.rank"),
        ("rollout.agent=a.py:run rollout.tools=t.py", "rollout.agent runs its own tools"),
        ("rollout.agent=a.py:run data.system_prompt=Hi", "data.system_prompt would be ignored"),
        ("rollout.tools=t.py data.chat_template=false", "rollout.tools needs the chat template"),
        ("rollout.environment=e.py:E data.chat_template=false", "rollout.environment needs the chat template"),
        ("rollout.backend=vllm rollout.temperature=0.005", "rollout.temperature=0.005 is outside vLLM's range"),
        ("rollout.backend=external trainer.eval_temperature=3", "trainer.eval_temperature=3.0 is outside vLLM's"),
        ("rollout.backend=external rollout.urls=127.0.0.1:8000", "rollout.urls.0 must be an address"),
        ("rollout.backend=external rollout.urls=http://a/v1?api_key=x", "rollout.urls.0 holds credentials"),
        ("rollout.backend=external rollout.urls=http://a rollout.api_key_env=sk-1", "not the key itself"),
        ("rollout.backend=external rollout.parallel.tensor=2", "rollout.parallel can't apply"),
        (
            "reward.models=a/b reward.models.0.devices=6 "
            "reward.models.0.parallel.pipeline=2 reward.models.0.parallel.data=2",
            "reward.models.0.devices=6 doesn't divide into replicas of 4",
        ),
        ("trainer.replay=old", "trainer.replay is only for trainer.mode=train_only"),
    ],
)
def test_settings_that_contradict_each_other(overrides, expected):
    assert expected in refusal(load_config, None, overrides.split())


def test_the_critic_follows_the_policy_where_it_says_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = "algorithm.name=ppo model.path=a/b model.dtype=float32 actor.devices=2 actor.parallel.sequence=2"
    policy += " actor.optimizer.beta1=0.5 actor.micro_batch_size=4"
    config = load_config(None, policy.split())
    assert critic_settings(config) == (config.model, config.actor)

    own = "critic.model.path=./c critic.optimizer.lr=1e-5 critic.backend=megatron critic.max_tokens_per_micro_batch=9"
    model, engine = critic_settings(load_config(config, [*own.split(), "actor.devices=4"]))
    assert (model.path, model.dtype) == (str(tmp_path / "c"), "float32")
    assert (engine.optimizer.lr, engine.optimizer.beta1, engine.devices) == (1e-5, 0.5, 4)
    assert (engine.parallel.sequence, engine.micro_batch_size, engine.max_tokens_per_micro_batch) == (1, None, 9)
    assert load_config(config, ["critic.warmup_steps=2", "algorithm.name=grpo", "critic=null"]).critic.warmup_steps == 0


def test_an_installed_backend_is_accepted_with_its_own_options(tmp_path, monkeypatch):
    package = tmp_path / "other-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: other\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[rl_engines.backends]\nother = other.engine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_config(None, ["actor.backend=other", "actor.options.own=1"]).actor.options == {"own": 1}


def test_a_config_is_copied_and_checked():
    config = Config()
    config.data.system_prompt = "Costs ${price}"
    copy = load_config(config, ["data.train=a/b:train"])
    assert (copy.data.system_prompt, config.data.train) == ("Costs ${price}", [])
    config.trainer.steps = 0
    assert "trainer.steps must be at least 1" in refusal(load_config, config)
    config.trainer.stpes = 1
    assert "Unknown key trainer.stpes" in refusal(load_config, config)


def test_a_mapping_may_hold_sections_paths_and_tuples(tmp_path):
    config = load_config({"model": ModelConfig(path="a/b"), "data": {"train": (tmp_path / "a.csv",)}})
    assert (config.model.path, config.data.train) == ("a/b", [f"{tmp_path}/a.csv"])
    assert "reward.functions.0 must be" in refusal(load_config, {"reward": {"functions": [len]}})


def test_require_names_the_first_missing_key_with_its_help():
    config = load_config(None, ["model.path=a/b"])
    require(config, "model.path", "trainer.seed")
    message = refusal(require, config, "model.path", "data.train", "reward.functions")
    assert message.startswith("data.train is required. Training data")


def test_options_of_any_dataclass():
    @dataclass
    class Options:
        size: int
        names: list[str] = field(default_factory=list)
        ratio: float = 0.5

    assert parse_options(Options, {"size": 2, "names": "a"}, "x") == Options(2, ["a"], 0.5)
    assert refusal(parse_options, Options, {}, "x") == "x.size is required."
    assert "Did you mean x.ratio?" in refusal(parse_options, Options, {"ration": 1}, "x")
    assert parse_options(FsdpOptions, {"head_chunk_tokens": 4}, "actor.options") == FsdpOptions(head_chunk_tokens=4)


PIECES = ["${", "}", "\\", "$", "???", "1e-6", "1_0", "null", "no", "trainer.seed", ": ", " #", "\r", "\n", "\x85", "'"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(text=texts, value=values, rate=st.floats(0, 1))
@example(text="\\\\${a} \\${b} ${c", value=["???", "\\???", "${trainer.seed}"], rate=1e-6)
def test_yaml_round_trip(tmp_path_factory, text, value, rate):
    config = load_config(None, ["data.train=[a.jsonl,a/b:train]", "model.path=a/b"])
    config.data.system_prompt, config.actor.optimizer.lr = text, rate
    config.reward.functions = [RewardFunctionConfig(name="regex", kwargs={"value": value})]
    file = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    file.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(file) == config
    assert load_config(config) == config
