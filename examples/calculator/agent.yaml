# The task of config.yaml, run by an agent that uses the `openai` client, which must be installed.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
rollout:
  agent: agent.py:solve
  max_turns: 2
  samples_per_prompt: 8
  max_new_tokens: 72
actor:
  optimizer:
    lr: 2.0e-5
trainer:
  steps: 8
  prompts_per_step: 4
