# Sums from reasoning-gym and word problems from GSM8K, three to one, each with its own reward. Sized for a CPU,
# to show the mechanics: a 135M model solves few of either.
# uv run --package rl-trainer --extra reasoning-gym rl train examples/mixture/config.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    - name: sums
      path: reasoning-gym:chain_sum?size=500&max_terms=2&max_digits=2
      weight: 3
      system_prompt: Reply with the number alone.
    - name: gsm8k
      path: ../gsm8k/train.jsonl
      weight: 1
      system_prompt: Solve the problem in a few short steps. End with the final number.
  val:
    - name: sums
      path: reasoning-gym:chain_sum?size=32&max_terms=2&max_digits=2
    - name: gsm8k
      path: ../gsm8k/val.jsonl
  curriculum: adaptive
reward:
  functions:
    - {name: data_source, sources: [sums]}
    - {name: gsm8k, sources: [gsm8k]}
rollout:
  samples_per_prompt: 8
  max_new_tokens: 128
  temperature: 0.8
actor:
  optimizer:
    lr: 1.0e-5
trainer:
  steps: 10
  prompts_per_step: 4
  eval_every: 5
