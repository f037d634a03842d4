# SmolLM2-135M-Instruct learns to write small Python functions that pass their tests. It needs bubblewrap.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: Reply with one code block.
reward:
  functions: code
rollout:
  samples_per_prompt: 8
  max_new_tokens: 48
  stop: ["\n```\n"]   # What follows the code block isn't graded.
actor:
  optimizer:
    lr: 1.0e-5
trainer:
  steps: 20
  prompts_per_step: 4
