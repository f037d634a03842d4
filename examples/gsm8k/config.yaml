# GRPO on a small sample of GSM8K, sized for a CPU. gpu.yaml trains on the whole data set.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: Solve the problem in a few short steps. End with the final number.
reward:
  functions: gsm8k
rollout:
  samples_per_prompt: 8
  max_new_tokens: 128
  temperature: 0.8
actor:
  optimizer:
    lr: 5.0e-6
trainer:
  steps: 5
  prompts_per_step: 4
