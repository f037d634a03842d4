model:
  path: /project/base
  dtype: float32
  trust_remote_code: false
  lora:
    rank: 2
    alpha: null
    targets:
    - v_proj
  processor: {}
data:
  train:
  - /project/train.jsonl
  val:
  - /project/val.jsonl
  prompt_key: null
  answer_key: null
  image_key: null
  video_key: null
  system_prompt: null
  max_prompt_tokens: 1024
  shuffle: true
  chat_template: auto
reward:
  functions:
  - name: /project/reward.py:vowels
    weight: 1.0
    kwargs: {}
  models: []
  services: []
  timeout_seconds: 30.0
  workers: 1
rollout:
  backend: local
  samples_per_prompt: 4
  max_new_tokens: 10
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  devices: null
  parallel:
    tensor: 1
    pipeline: 1
    data: 1
    sequence: 1
    expert: 1
  memory_fraction: null
  options: {}
  urls: []
  api_key_env: null
  timeout_seconds: 600.0
  max_restarts: 3
  tools: []
  environment: null
  agent: null
  max_turns: 8
  tool_timeout_seconds: 60.0
algorithm:
  name: grpo
  advantage: auto
  loss: auto
  aggregation: auto
  clip_low: auto
  clip_high: auto
  dual_clip: auto
  resample_rounds: auto
  overlong_buffer: auto
  overlong_penalty: 1.0
  entropy_coef: 0.0
  updates_per_step: 1
  kl_coef: 0.1
  kl_in: loss
  kl_estimator: auto
  kl_target: null
  kl_horizon: 10000
  gamma: 1.0
  gae_lambda: 0.95
  whiten_advantages: true
  value_clip: 0.5
  max_staleness: 0
  correction: auto
  correction_cap: 2.0
  teacher: null
  teacher_coef: 1.0
  routing_replay: false
actor:
  backend: fsdp
  devices: 1
  max_tokens_per_micro_batch: 65536
  micro_batch_size: null
  parallel:
    tensor: 1
    pipeline: 1
    data: 1
    sequence: 1
    expert: 1
  offload_weights: false
  offload_optimizer: false
  options: {}
  optimizer:
    lr: 0.01
    weight_decay: 0.0
    beta1: 0.9
    beta2: 0.999
    eps: 1.0e-08
    max_grad_norm: 1.0
    warmup_steps: 0
    schedule: constant
    min_lr_ratio: 0.1
critic:
  warmup_steps: 0
  model: {}
  backend: null
  devices: null
  max_tokens_per_micro_batch: null
  micro_batch_size: null
  parallel: {}
  offload_weights: null
  offload_optimizer: null
  options: {}
  optimizer: {}
cluster:
  executor: auto
  address: null
  devices_per_node: null
  colocate: true
  device: cpu
  device_memory_gib: null
trainer:
  output_dir: /project/lora
  steps: 2
  prompts_per_step: 2
  seed: 0
  eval_every: 0
  eval_temperature: 0.0
  save_every: 0
  save_every_minutes: 20.0
  keep_checkpoints: 1
  keep_best: null
  loggers: []
  max_restarts: 2
  mode: full
  replay: null
