model: model
data:
- source: train.jsonl
  subset: null
  split: null
  where: {}
  limit: null
  weight: 1.0
algorithm: ppo
rewards:
  short:
    weight: 1.0
    use: reward.py:short
credit:
  rule: dense
  strength: 0.5
  use: null
steps: 2
epochs: null
seed: 0
out: run
device: cpu
dtype: auto
fast: true
gradient_checkpointing: false
token_budget: null
max_logprob_gap: null
reward_timeout: 300.0
trust_remote_code: false
prompt:
  system: null
  template: '{prompt}'
  opening: ''
  stop: []
  chat: true
  max_tokens: null
  demonstration: null
rollout:
  prompts: 1
  group: 2
  max_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  no_signal: keep
  redraws: 3
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  target_modules:
  - q_proj
  - v_proj
optim:
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  warmup: 0
  schedule: constant
  max_grad_norm: 1.0
update:
  epochs: 2
  minibatches: 1
score:
  no_end_penalty: 0.0
  normalize: true
  clip: null
advantage:
  estimator: gae
  scale: false
  whiten: true
  gamma: 1.0
  lam: 0.95
  use: null
loss:
  clip_low: 0.2
  clip_high: 0.2
  ratio: token
  normalize: token
  mask_truncated: false
  entropy: 0.0
  use: null
kl:
  coef: 0.04
  estimator: k1
  placement: reward
  target: 1.0
  horizon: 10
critic:
  separate: false
  coef: 0.1
  clip: 0.2
  lr: 0.01
  warmup: 0
eval:
  data:
  - source: valid.jsonl
    subset: null
    split: null
    where: {}
    limit: null
    weight: 1.0
  test:
  - source: test.jsonl
    subset: null
    split: null
    where: {}
    limit: null
    weight: 1.0
  every: 20
  max_tokens: null
checkpoint:
  every: 10
  keep: 3
monitors:
  reward:
    threshold: null
    action: warn
  hacking:
    threshold: null
    action: warn
  kl:
    threshold: null
    action: warn
  entropy:
    threshold: null
    action: warn
  length:
    threshold: null
    action: warn
  truncation:
    threshold: null
    action: warn
  no_signal:
    threshold: null
    action: warn
  faults:
    threshold: null
    action: warn
trackers: []
sandbox:
  confine: true
  workers: null
  timeout: 10.0
  memory_mb: 2048
