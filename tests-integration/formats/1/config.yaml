{
  "model": {
    "path": "./base",
    "dtype": "float32"
  },
  "data": {
    "train": "train.jsonl",
    "val": "val.jsonl"
  },
  "reward": {
    "functions": "reward.py:vowels",
    "workers": 1
  },
  "rollout": {
    "samples_per_prompt": 4,
    "max_new_tokens": 10
  },
  "actor": {
    "optimizer": {
      "lr": 0.01
    }
  },
  "cluster": {
    "device": "cpu"
  },
  "trainer": {
    "steps": 2,
    "prompts_per_step": 2,
    "output_dir": "run",
    "keep_checkpoints": 1
  }
}
