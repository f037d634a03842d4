# GRPO on the whole of GSM8K, sized for one GPU of 80 GB.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main:train
  val: openai/gsm8k:main:test
  system_prompt: Solve the problem step by step. Put the final number in \boxed{}.
reward:
  functions: gsm8k
rollout:
  samples_per_prompt: 8
  max_new_tokens: 512
actor:
  optimizer:
    lr: 1.0e-6
    warmup_steps: 10
cluster:
  device: cuda
trainer:
  output_dir: ../../runs/gsm8k-gpu
  steps: 200
  prompts_per_step: 64
  eval_every: 20
  save_every: 20
