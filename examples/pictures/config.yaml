# SmolVLM-256M-Instruct learns to name the color of a square in one word, at half its usual resolution.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
data:
  train: train.parquet
  val: val.parquet
reward:
  functions: reward.py:score
rollout:
  backend: local  # vLLM takes this model's tiles only at 512 pixels.
  samples_per_prompt: 16
  max_new_tokens: 3
actor:
  optimizer:
    lr: 5.0e-6
trainer:
  steps: 6
  prompts_per_step: 4
