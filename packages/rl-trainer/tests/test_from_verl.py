import re
import shlex

import pytest

from rl_config import ConfigError, RewardFunctionConfig, load_config
from rl_config.critic import critic_settings
from rl_config.keys import lookup
from rl_trainer.commands.from_verl import convert

GRPO = r"""
# It's the usual one.
MODEL=${POLICY_OF_THIS_TEST:-Qwen/Qwen3-0.6B}
python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo data.train_files="['train set.jsonl', 'more.jsonl']" data.val_files=$HOME/v.parquet \
    data.train_batch_size=8 data.max_response_length=1024 data.truncation='error' \
    actor_rollout_ref.model.path=$MODEL actor_rollout_ref.actor.optim.lr=3E-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=5 \
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_type=mse \
    actor_rollout_ref.actor.fsdp_config.optimizer_offload=True actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=5 actor_rollout_ref.rollout.top_k=-1 \
    ++actor_rollout_ref.ref.fsdp_config.param_offload=True \
    algorithm.use_kl_in_reward=False trainer.critic_warmup=0 trainer.logger='["console","wandb"]' \
    trainer.project_name=p trainer.experiment_name=e trainer.n_gpus_per_node=2 trainer.nnodes=1 \
    trainer.save_freq=-1 trainer.test_freq=5 trainer.total_epochs=3 $@ 2>&1 | tee log
"""
BASE = "ARR.model.path=a/b data.train_files=t.jsonl trainer.total_training_steps=50"
GROUPS = "algorithm.adv_estimator=grpo ARR.rollout.n=4"
TEACHER = "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=/models/big"


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")

    def converted(line):
        text, notes = convert([line.replace("ARR", "actor_rollout_ref")])
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        (file := tmp_path / "elsewhere/a.yaml").write_text(text, encoding="utf-8")
        return load_config(file), text, notes

    return converted


def test_a_grpo_script(converted, tmp_path):
    (tmp_path / "train set.jsonl").write_text('{"prompt": "a"}\n' * 20)
    (tmp_path / "more.jsonl").write_text('{"prompt": "a"}\n' * 15)
    config, text, notes = converted(GRPO)
    expected = {
        "model.path": "Qwen/Qwen3-0.6B",
        "data.train": [f"{tmp_path}/train set.jsonl", f"{tmp_path}/more.jsonl"],
        "data.val": ["/home/ann/v.parquet"],
        "data.max_prompt_tokens": 512,
        "reward.functions": [RewardFunctionConfig(name="data_source")],
        "rollout.backend": "auto",
        "rollout.samples_per_prompt": 5,
        "rollout.max_new_tokens": 1024,
        "algorithm.updates_per_step": 2,
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k2",
        "actor.micro_batch_size": 10,
        "actor.offload_optimizer": True,
        "actor.optimizer.lr": 3e-6,
        "actor.optimizer.weight_decay": 0.01,
        "trainer.steps": 12,
        "trainer.eval_every": 5,
        "trainer.output_dir": f"{tmp_path}/runs/p/e",
    }
    assert {key: lookup(config, key) for key in expected} == expected
    left = [note.removeprefix("Not carried over: ") for note in notes if note.startswith("Not carried")]
    reference = "actor_rollout_ref.ref.fsdp_config.param_offload"
    keys = ["data.truncation", reference, "trainer.critic_warmup", "trainer.logger"]
    assert [line.partition("=")[0] for line in left] == keys
    assert text.endswith("".join(f"#   {line}\n" for line in left))
    assert "data.max_prompt_length=512" in notes[-1]
    expanded = (
        GRPO.split("\n", 3)[3].replace("\\\n", "").replace("$MODEL", "Qwen/Qwen3-0.6B").replace("$HOME", "/home/ann")
    )
    assert convert(shlex.split(expanded)) == (text, notes)
    (tmp_path / "run.sh").write_bytes(GRPO.replace("\\\n", "\\ \n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert convert(["run.sh"]) == (text, notes)


def test_a_ppo_line_gives_the_critic_its_own_defaults(converted):
    config, _, _ = converted(
        f"{BASE} algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive critic.model.path=~/critic "
        "ARR.model.lora_rank=8 ARR.model.target_modules=[q_proj] ARR.actor.optim.lr_warmup_steps_ratio=0.1 "
        "critic.ppo_micro_batch_size_per_gpu=2 critic.model.fsdp_config.param_offload=True trainer.critic_warmup=3"
    )
    algorithm, (model, critic) = config.algorithm, critic_settings(config)
    assert (algorithm.name, algorithm.gae_lambda, algorithm.kl_in, algorithm.kl_target) == ("ppo", 1, "reward", 0.1)
    assert (config.rollout.samples_per_prompt, algorithm.updates_per_step, config.critic.warmup_steps) == (1, 4, 3)
    assert (config.model.lora.alpha, config.actor.optimizer.warmup_steps) == (16, 5)
    assert (model.path, model.lora.rank, critic.offload_weights) == ("/home/ann/critic", 0, True)
    assert (critic.optimizer.lr, critic.optimizer.warmup_steps, critic.micro_batch_size) == (1e-5, 0, 16)


@pytest.mark.parametrize(
    ("options", "thresholds", "reason"),
    [
        ("token_k1", "null", "must have one entry"),
        ("geometric", "2", "none of verl's options"),
        ("token_k3", "0.5_2.0", "takes one bound"),
        ("token_k1", "0.0_2.0", "a positive bound"),
    ],
)
def test_a_rejection_mask_that_verl_would_refuse_is_named(converted, options, thresholds, reason):
    section = "algorithm.rollout_correction"
    config, text, _ = converted(f"{BASE} {section}.rollout_rs={options} {section}.rollout_rs_threshold={thresholds}")
    assert not config.algorithm.gap_masks
    assert re.search(f"rollout_rs={options}: .*{reason}", text)


@pytest.mark.parametrize("prefix", ["", "reward."])
def test_rewards_by_their_old_and_new_names(converted, prefix):
    function = f"{prefix}custom_reward_function"
    config, _, _ = converted(
        f"{BASE} {function}.path=~/r.py +{function}.reward_kwargs={{low:1e-3,id:007}} {prefix}reward_model.enable=True "
        f"{prefix}reward_model.{'model_path' if prefix else 'model.path'}=c/d"
    )
    kwargs = {"low": 0.001, "id": "007"}
    assert config.reward.functions == [RewardFunctionConfig(name="/home/ann/r.py:compute_score", kwargs=kwargs)]
    assert [model.path for model in config.reward.models] == ["c/d"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--config-name ppo_megatron_trainer.yaml trainer.nnodes=2 ARR.actor.ppo_micro_batch_size_per_gpu=3 "
            "ARR.actor.megatron.tensor_model_parallel_size=2 ARR.actor.megatron.pipeline_model_parallel_size=2",
            {"actor.backend": "megatron", "actor.devices": 16, "actor.micro_batch_size": 12},
        ),
        (
            "ARR.actor.use_dynamic_bsz=True ARR.actor.ppo_max_token_len_per_gpu=3000 "
            "ARR.actor.ulysses_sequence_parallel_size=2 ARR.actor.ppo_micro_batch_size_per_gpu=3",
            {"actor.max_tokens_per_micro_batch": 6000, "actor.micro_batch_size": None},
        ),
        (
            "algorithm.norm_adv_by_std_in_grpo=False ARR.actor.policy_loss.loss_mode=gspo ARR.actor.clip_ratio_c=10 "
            "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,len:128} algorithm.filter_groups.enable=True",
            {"algorithm.advantage": "dr_grpo", "algorithm.overlong_buffer": 0.25, "algorithm.resample_rounds": 10},
        ),
        ("ARR.rollout.multi_turn.tool_config_path=/t.yaml", {"rollout.tools": ["/t.yaml"]}),
        ("ARR.rollout.multi_turn.tool_config_path=/t.yaml ARR.rollout.multi_turn.enable=False", {"rollout.tools": []}),
        ("ARR.actor.megatron.router_replay.mode=R3", {"algorithm.routing_replay": "sampler"}),
        ("ARR.actor.policy_loss.loss_mode=cispo ARR.actor.clip_ratio_low=10", {"algorithm.clip_low": 1}),
        (
            "ARR.actor.policy_loss.loss_mode=gspo ARR.actor.loss_agg_mode=token-mean",
            {"algorithm.aggregation": "seq-mean-token-mean"},
        ),
        (
            "ARR.actor.ppo_epochs=2 +data.apply_chat_template_kwargs.enable_thinking=False "
            "+ARR.rollout.min_p=0.05 +ARR.rollout.stop=[END]",
            {
                "algorithm.epochs_per_step": 2,
                "data.chat_template_kwargs": {"enable_thinking": False},
                "rollout.min_p": 0.05,
                "rollout.stop": ["END"],
            },
        ),
        (
            "data.max_response_length=99 ARR.rollout.response_length=64 ARR.rollout.val_kwargs.temperature=0.6",
            {"rollout.max_new_tokens": 64, "trainer.eval_temperature": 0.6},
        ),
        (
            "ARR.actor.ulysses_sequence_parallel_size=4 ARR.actor.fsdp_config.ulysses_sequence_parallel_size=1",
            {"actor.parallel.sequence": 4},
        ),
        (
            "model_engine=megatron ARR.actor.megatron.param_offload=True ARR.actor.fsdp_config.param_offload=False "
            "ARR.model.lora.rank=8 ARR.model.lora.target_modules=[linear_fc1]",
            {"actor.offload_weights": True, "model.lora.alpha": 32, "model.lora.targets": ["gate_proj", "up_proj"]},
        ),
        ("ARR.model.lora_rank=4 ARR.model.lora_adapter_path=/adapters/sft", {"model.path": "/adapters/sft"}),
        (
            "data.max_response_length=64 'data.max_prompt_length=${data.max_response_length}'",
            {"data.max_prompt_tokens": 64},
        ),
        (
            f"{TEACHER} distillation.distillation_loss.distillation_loss_coef=0.5",
            {
                "algorithm.teacher": "/models/big",
                "algorithm.teacher_coef": 0.5,
                "reward.functions": [RewardFunctionConfig(name="data_source")],
            },
        ),
        (f"{TEACHER} distillation.distillation_loss.use_task_rewards=False", {"reward.functions": []}),
        (f"{TEACHER} ARR.rollout.n=1", {"algorithm.teacher": "/models/big", "reward.functions": []}),
        ("\nARR.actor.megatron.pipeline_model_parallel_size=2\n", {"actor.backend": "megatron"}),
        (f"{TEACHER} distillation.enabled=False", {"algorithm.teacher": None}),
        ("custom_reward_function.path=$(find_it)", {"reward.functions": []}),
    ],
)
def test_settings_that_depend_on_each_other(converted, line, expected):
    config, _, _ = converted(f"{BASE} {GROUPS} {line}")
    assert {key: lookup(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("algorithm.adv_estimator=opo", "algorithm.adv_estimator=opo: algorithm.name has no match"),
        ("algorithm.adv_estimator=grpo", "doesn't load yet: algorithm.name=grpo compares the samples"),
        ("data.train_batch_size=$UNSET_IN_THIS_TEST", "needs a shell"),
        ("data.train_batch_size=many", "data.train_batch_size=many: it should be a value like 1024"),
        ("data.train_batch_size=100", "Each step makes one update"),
        ("trainer.total_training_steps=null trainer.total_epochs=2", "Set trainer.steps to 2 x (rows // 1024)"),
        ("actor_rollout_ref.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "the KL enters in one place"),
        ("--config-name=mine", "config files and deletions are not read"),
        (TEACHER, "differs from verl's loss_mode=k3"),
        (f"{TEACHER} {GROUPS} ARR.rollout.n=1".replace("ARR", "actor_rollout_ref"), "The task's reward is left out"),
        (f"{TEACHER} +distillation.teacher_models.b.model_path=/b", "takes one model, and 2 are given"),
        ("actor_rollout_ref.model.path=", "model.path is missing"),
        ("brand.new=1", "brand.new=1: there is no such setting"),
    ],
)
def test_what_is_not_carried_over_is_said(line, expected):
    assert expected in "\n".join(convert([*BASE.replace("ARR", "actor_rollout_ref").split(), *line.split()])[1])


@pytest.mark.parametrize(
    ("above", "size", "expected"),
    [
        ('batch=512; if [ "${CHIP_OF_THIS_TEST:-gpu}" = other ]; then batch=256; fi', 512, ""),
        ("batch=512; command -v npu-smi && batch=256", 512, "Line 1 looks for an Ascend NPU"),
        ("batch=512\nif [ -d /fast ]; then batch=256; fi", 1024, "it depends on the condition in line 2"),
        ("batch=$((256 * $(nproc)))", 1024, "it depends on what `nproc` prints in line 1"),
        ("batch=$UNSET_IN_THIS_TEST", 1024, "it needs $UNSET_IN_THIS_TEST, which is not set"),
        ("batch=$((256 + UNSET_IN_THIS_TEST))", 256, "Check data.train_batch_size=256: it uses $UNSET_IN_THIS_TEST"),
        ("batch=512; source ./sizes.sh", 512, "reads ./sizes.sh, whose variables are not applied"),
        ("batch=512; echo data.train_batch_size=1\npython3 main.py trainer.nnodes=2", 512, "Line 2 starts another run"),
        ("batch=512\n  trainer.nnodes=2", 512, "trainer.nnodes. A shell doesn't pass line 2"),
    ],
)
def test_a_size_is_right_or_named(converted, above, size, expected):
    script = f"{above}\npython3 -m verl.trainer.main_ppo {BASE} {GROUPS} data.train_batch_size=$batch"
    config, _, notes = converted(script)
    assert config.trainer.prompts_per_step == size
    assert expected in "\n".join(notes)


def test_nothing_in_a_script_is_run(converted, tmp_path):
    converted(
        "touch a; echo > b; x=$(touch c) y=`touch d`; cat <(touch e); eval 'touch f'; bash -c 'touch g'\n"
        f"z=$((__import__('os').mkdir('h'))); python3 -m verl.trainer.main_ppo {BASE} | tee i"
    )
    assert [file.name for file in tmp_path.iterdir()] == ["elsewhere"]


def test_keys_and_escape_codes_stay_out_of_the_result(converted, monkeypatch):
    monkeypatch.setenv("JUDGE", "s3cret-of-the-judge")
    _, text, notes = converted(
        f"{BASE} custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.api_key=$JUDGE "
        "+ray_kwargs.env_vars.WANDB_API_KEY=$JUDGE a.b='\x1b[2J'"
    )
    assert "api_key=***" in text
    assert not re.search("s3cret|\x1b", text + "".join(notes))


@pytest.mark.parametrize("arguments", [[], ["run.sh"], ["python3 a.b='c"], ["exit 1\npython3 a.b=1"]])
def test_no_command_line(arguments):
    with pytest.raises(ConfigError, match="verl"):
        convert(arguments)
