# SmolLM2-135M-Instruct learns a format from demonstrations, most of which spell the number out.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demonstrations-train.jsonl
  val: demonstrations-val.jsonl
  system_prompt: Write the warehouse line.
algorithm:
  name: sft
actor:
  optimizer:
    lr: 1.0e-4
trainer:
  output_dir: runs/sft
  steps: 12
  prompts_per_step: 8
