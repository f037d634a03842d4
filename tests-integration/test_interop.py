"""Files written for verl, TRL and slime train as they are. None of those packages is installed."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import AddedToken

import tiny
from projects import run_project, samples, write_project
from rl_config import load_config
from rl_trainer import train
from rl_trainer.commands.from_verl import convert
from rl_trainer.planning.summary import summarize

VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, ground_truth) == ("openai/gsm8k", f"00{extra_info['index']}")
    return {"score": len(set(solution_str)) / 10, "from_tools": sum(extra_info.get("tool_rewards", []))}
"""
VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Hint(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        return kwargs["create_kwargs"]["hint"], ToolResponse()

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=instance_id), 0.5, {}
"""
VERL_TOOLS = """
tools:
  - class_name: hint_tool.Hint
    config: {type: native}
    tool_schema: {type: function, function: {name: hint, description: help, parameters: {type: object, properties: {}}}}
"""
VERL_LINE = """python3 -m verl.trainer.main_ppo data.train_files=rows.parquet data.val_files=rows.parquet
    data.train_batch_size=4 data.max_response_length=8 ARR.actor.ppo_mini_batch_size=2 ARR.actor.optim.lr=1e-3
    ARR.actor.ppo_micro_batch_size_per_gpu=4 ARR.rollout.name=vllm ARR.rollout.tensor_model_parallel_size=1
    ARR.rollout.gpu_memory_utilization=0.6 trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.total_epochs=2
    trainer.save_freq=-1 trainer.test_freq=1 trainer.project_name=p trainer.experiment_name=e trainer.logger=console"""
TRL_REWARD = """
def variety(completions, level, **kwargs):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [len(set(text)) * weight for text, weight in zip(texts, level)]
"""
SLIME_REWARD = """
from slime.utils.types import Sample

async def custom_rm(args, sample: Sample) -> float:
    assert sample.label == "NA" and sample.metadata == {"id": 7}
    return len(set(sample.response)) - (sample.status == Sample.Status.TRUNCATED)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{index}+0?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": f"00{index}"},
            "extra_info": {"index": index, "tools_kwargs": {"hint": {"create_kwargs": {"hint": f"try {index}"}}}},
        }
        for index in range(4)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "verl_reward.py").write_text(VERL_REWARD)
    return write_project(tmp_path)


def assert_trained(history):
    steps = [line for line in history if line["step"]]
    assert len(steps) == 2
    assert all(line["reward/unscored"] == 0 and line["rollout/logprob_gap"] < 1e-4 for line in steps)
    assert any(line["actor/grad_norm"] > 0 for line in steps)


@pytest.mark.parametrize(
    "algorithm",
    [
        "algorithm.adv_estimator=grpo ARR.rollout.n=8 ARR.actor.use_kl_loss=True ARR.actor.kl_loss_coef=0.001",
        "algorithm.adv_estimator=gae critic.optim.lr=1e-4 custom_reward_function.path=verl_reward.py",
    ],
)
def test_a_verl_command_line_converts_plans_and_runs(project, algorithm):
    line = f"{VERL_LINE} {algorithm} ARR.model.path={tiny.model_path()} critic.model.path={tiny.model_path()}"
    (project / "converted.yaml").write_text(convert(line.replace("ARR", "actor_rollout_ref").split())[0])
    config = load_config(project / "converted.yaml", ["model.dtype=float32"])
    assert summarize(config)["fits"]
    assert_trained(history := train(config))
    assert history[-1]["val/openai/gsm8k/reward"] == history[-1]["val/reward"]


def test_verls_tools_and_reward_with_a_template_that_rewrites_earlier_turns(project):
    # One token is a whole call, so a random model makes some. With more stop ids, it also ends its turns.
    call = '<tool_call>{"name": "hint", "arguments": {}}</tool_call>'
    model = tiny.save_model(
        project / "model",
        vocab_size=tiny.VOCAB + 1,
        eos_token_id=[tiny.EOS, *range(30, 36)],
        max_position_embeddings=512,
    )
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(call, normalized=False)])
    tokenizer.chat_template = tiny.TEMPLATE.replace(
        "m.content", "(m.content if loop.last else m.content | replace('e', ''))"
    )
    tokenizer.save_pretrained(model)
    (project / "hint_tool.py").write_text(VERL_TOOL)
    (project / "tools.yaml").write_text(VERL_TOOLS)
    settings = [f"model.path={model}", "data={train: rows.parquet, val: []}", "reward.functions=verl_reward.py"]
    assert_trained(
        run_project(project, *settings, "rollout={tools: tools.yaml, max_new_tokens: 80, samples_per_prompt: 24}")
    )
    helped = [line for line in samples(project / "run") if line["metrics"]["from_tools"]]
    assert helped
    assert all(re.fullmatch(r"try \d", line["messages"][1]["content"]) for line in helped)


def test_an_agent_whose_episodes_have_two_pieces_and_of_which_some_crash(project):
    (project / "agent.py").write_text(
        "from openai import AsyncOpenAI\n"
        "async def run(row, url):\n"
        "    async with AsyncOpenAI(base_url=url, api_key='none') as client:\n"
        "        texts = []\n"
        "        for question in (row['prompt'], 'again'):\n"
        "            messages = [{'role': 'user', 'content': question}]\n"
        "            reply = await client.chat.completions.create(model='m', messages=messages)\n"
        "            texts.append(reply.choices[0].message.content)\n"
        "    return len(set(''.join(texts))) / (row['answer'] != '0')\n"
    )
    settings = ["rollout.agent=agent.py:run", "reward.functions=[]", "data={val: [], shuffle: false}"]
    first, second = run_project(project, *settings)
    assert (first["reward/failed"], first["reward/unscored"]) == (4, 0)
    assert (second["reward/failed"], second["actor/trained_samples"]) == (0, 16)
    assert 0 < second["rollout/logprob_gap"] < 1e-4


def test_trls_standard_and_conversational_rows_in_one_run(project):
    (project / "standard.json").write_text(json.dumps([{"prompt": "one", "level": 1}]))
    (project / "chat.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "two"}], "level": 2}))
    (project / "trl_reward.py").write_text(TRL_REWARD)
    assert_trained(
        run_project(
            project, "data={train: [standard.json, chat.jsonl], val: []}", "reward.functions=trl_reward.py:variety"
        )
    )


def test_slimes_rows_and_reward(project):
    (project / "slime.jsonl").write_text(
        (json.dumps({"input": "say", "label": "NA", "metadata": {"id": 7}}) + "\n") * 3
    )
    (project / "slime_reward.py").write_text(SLIME_REWARD)
    assert_trained(
        run_project(project, "data={train: 'slime.jsonl@[0:2]', val: []}", "reward.functions=slime_reward.custom_rm")
    )
