# GRPO on all weights of a dense 8B model on one GPU of 80 GB. Masters and moments take 92 GiB of host memory.
# The model's folder holds only its shape. To train, add model.path=Qwen/Qwen3-8B.
model:
  path: ./Qwen3-8B
data:
  train: openai/gsm8k:main:train
  val: openai/gsm8k:main:test
  system_prompt: Solve the problem step by step. Put the final number in \boxed{}.
  max_prompt_tokens: 512
reward:
  functions: gsm8k
rollout:
  backend: local  # It samples from the actor's own weights.
  samples_per_prompt: 8
  max_new_tokens: 2048
actor:
  offload_optimizer: always
  options: {gradient_checkpointing: true}
  optimizer: {lr: 1.0e-6, warmup_steps: 10}
cluster: {device: cuda, device_memory_gib: 79, devices_per_node: 1}
trainer: {steps: 200, prompts_per_step: 32, eval_every: 20, save_every: 20}
