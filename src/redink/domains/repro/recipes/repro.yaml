# GRPO on repairing a paper's code and judging its claim. Sized for one GPU; on a CPU, set model= to a small one.
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
data: builtin:repro
env: {name: repro, max_turns: 20}
algorithm: grpo
credit: sequence
steps: 100
prompt:
  system: You check papers. Reply with one command and nothing else.
rollout: {prompts: 8, group: 8, max_tokens: 256, temperature: 1.0}
lora: {rank: 16, alpha: 32}
optim: {lr: 1.0e-4}
kl: {coef: 0.02}
eval: {data: auto, test: auto, every: 20}
checkpoint: {every: 10}
