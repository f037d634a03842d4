# PPO on a dense 8B model, on one node of 8 GPUs that take turns to sample and train.
# The model's folder holds only its shape, which is all that `rl plan` and `rl check` need.
# To train, add model.path=Qwen/Qwen3-8B, or the folder that you downloaded it to.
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
  samples_per_prompt: 4
  max_new_tokens: 2048
algorithm:
  name: ppo
  updates_per_step: 4
actor:
  backend: fsdp
  devices: 8
  offload_optimizer: true
  optimizer: {lr: 1.0e-6, warmup_steps: 10}
critic:
  warmup_steps: 10
  optimizer: {lr: 1.0e-5}
cluster: {device: cuda, device_memory_gib: 79, devices_per_node: 8}
trainer: {steps: 200, prompts_per_step: 256, eval_every: 20, save_every: 20}
