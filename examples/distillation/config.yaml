# On-policy distillation: the 360M model scores each token that the 135M model samples. There is no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../quickstart/train.jsonl
  val: ../quickstart/val.jsonl
  system_prompt: 'Turn the order into JSON with the keys "item" and "quantity".'
rollout:
  samples_per_prompt: 4
  max_new_tokens: 24
algorithm:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
actor:
  optimizer:
    lr: 2.0e-5
trainer:
  steps: 12
  prompts_per_step: 6
  eval_temperature: 1.0
