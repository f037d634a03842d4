# GRPO on a dense 8B model on one GPU of 16 GB: a LoRA adapter on a 4-bit base, which the sampler shares.
# The model's folder holds only its shape. To train, add model.path=Qwen/Qwen3-8B. It needs the nf4 extra.
model:
  path: ./Qwen3-8B
  lora: {rank: 16}
  quantization: nf4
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
actor:
  options: {gradient_checkpointing: true}
  optimizer: {lr: 2.0e-5, warmup_steps: 10}
cluster: {device: cuda, device_memory_gib: 14.5, devices_per_node: 1}
trainer: {steps: 200, prompts_per_step: 8, eval_every: 50, save_every: 20}
