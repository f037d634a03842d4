# After sft.yaml, in the place of rl.yaml: DPO learns the same preference from pairs.
model:
  path: runs/sft/model
data:
  train: pairs-train.jsonl
  val: pairs-val.jsonl
  system_prompt: Write the warehouse line.
algorithm:
  name: dpo
  beta: 0.1
actor:
  optimizer:
    lr: 1.0e-5
trainer:
  output_dir: runs/dpo
  steps: 6
  prompts_per_step: 8
