# GRPO on a 30B mixture of experts: two nodes of 8 GPUs train with Megatron-Core, and a third samples.
# The model's folder holds only its shape, which is all that `rl plan` and `rl check` need.
# To train, add model.path=Qwen/Qwen3-30B-A3B, or the folder that you downloaded it to.
model:
  path: ./Qwen3-30B-A3B
data:
  train: openai/gsm8k:main:train
  val: openai/gsm8k:main:test
  system_prompt: Solve the problem step by step. Put the final number in \boxed{}.
  max_prompt_tokens: 512
reward:
  functions: gsm8k
rollout:
  samples_per_prompt: 8
  max_new_tokens: 2048
  devices: 8
actor:
  backend: megatron
  devices: 16
  parallel: {tensor: 2, pipeline: 2, expert: 4}
  optimizer: {lr: 1.0e-6, warmup_steps: 10}
cluster: {address: auto, colocate: false, device: cuda, device_memory_gib: 79, devices_per_node: 8}
trainer: {steps: 200, prompts_per_step: 128, eval_every: 20, save_every: 20}
