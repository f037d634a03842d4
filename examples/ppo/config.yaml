# The quickstart's task with PPO. A critic, which starts as a copy of the policy, judges each token.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../quickstart/train.jsonl
  val: ../quickstart/val.jsonl
  system_prompt: 'Turn the order into JSON with the keys "item" and "quantity".'
reward:
  functions: ../quickstart/reward.py:score
rollout:
  samples_per_prompt: 8
  max_new_tokens: 24
algorithm:
  name: ppo
actor:
  optimizer:
    lr: 2.0e-5
critic:
  warmup_steps: 4
  optimizer:
    lr: 5.0e-5
trainer:
  steps: 24
  prompts_per_step: 3
