# SmolLM2-135M-Instruct learns to turn an order into exactly {"item": "muffins", "quantity": 5}.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: 'Turn the order into JSON with the keys "item" and "quantity".'
reward:
  functions: reward.py:score
rollout:
  samples_per_prompt: 8
  max_new_tokens: 32
actor:
  optimizer:
    lr: 2.0e-5
trainer:
  steps: 32
  prompts_per_step: 4
  eval_every: 16
