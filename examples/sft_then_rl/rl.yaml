# After sft.yaml: GRPO rewards only the exact line, with the number in digits.
model:
  path: runs/sft/model
data:
  train: problems-train.jsonl
  val: problems-val.jsonl
  system_prompt: Write the warehouse line.
reward:
  functions: exact_match
rollout:
  samples_per_prompt: 8
  max_new_tokens: 8
actor:
  optimizer:
    lr: 2.0e-5
trainer:
  output_dir: runs/rl
  steps: 6
  prompts_per_step: 4
