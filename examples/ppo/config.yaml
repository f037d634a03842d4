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
  updates_per_step: 4
  gae_lambda: 1.0
actor:
  optimizer:
    lr: 8.0e-6
critic:
  warmup_steps: 4
  optimizer:
    lr: 4.0e-5
trainer:
  steps: 20
  prompts_per_step: 4
