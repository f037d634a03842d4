# As it is, this teaches a small model, on a CPU, to turn an order into exactly {"item": "muffins", "quantity": 5}.
# For your own task, change the data, the system prompt and the reward. Paths are relative to this file.
#
#   rl preview config.yaml                  shows the prompts as the model will see them
#   rl train config.yaml                    trains; run again, it resumes
#   rl train config.yaml trainer.steps=64   any key can be set on the command line

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct   # a Hugging Face id, or a folder
  # lora: {rank: 16}                          # trains an adapter, in less memory; it wants a higher lr

data:
  train: train.jsonl   # rows with a `prompt` (text or messages) and an `answer`; also JSON, Parquet, CSV or Excel
  val: val.jsonl       # optional: scored before, during and after training
  system_prompt: 'Turn the order into JSON with the keys "item" and "quantity".'

reward:
  functions: reward.py:score   # or a built-in grader, such as exact_match, gsm8k or math

rollout:
  samples_per_prompt: 8   # a group: the model moves towards the better of these
  max_new_tokens: 32      # longer answers are cut, so raise it for your task

algorithm:
  name: grpo

actor:
  optimizer:
    lr: 2.0e-5   # high, for a short run of a small model; the default is 1.0e-6

trainer:
  steps: 32
  prompts_per_step: 4
  eval_every: 16
  # output_dir: runs/first     # the default is runs/NAME in the working directory, NAME being this folder's name
  # loggers: [tensorboard]     # also wandb and mlflow
