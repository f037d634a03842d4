# RLHF: PPO steers distilgpt2 toward positive film reviews, as judged by a sentiment classifier.
model:
  path: distilbert/distilgpt2
data:
  train: train.jsonl
  val: val.jsonl
reward:
  models:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
rollout:
  samples_per_prompt: 2
  max_new_tokens: 16
algorithm:
  name: ppo
  updates_per_step: 2
  gae_lambda: 1.0
  kl_coef: 0.1
  kl_in: reward
actor:
  optimizer:
    lr: 2.0e-5
critic:
  optimizer:
    lr: 5.0e-5
trainer:
  steps: 20
  prompts_per_step: 16
  eval_temperature: 1.0
