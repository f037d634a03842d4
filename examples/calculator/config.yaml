# SmolLM2-135M-Instruct learns to hand arithmetic to a tool, and to answer with the result.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
reward:
  functions: reward.py:score
rollout:
  tools: tools.py
  max_turns: 2
  samples_per_prompt: 8
  max_new_tokens: 72
actor:
  optimizer:
    lr: 2.0e-5
trainer:
  steps: 8
  prompts_per_step: 4
