# GRPO for Qwen2.5-Coder-1.5B-Instruct on OpenCodeInstruct, sized for one 80 GB GPU or more.
extends: python
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
data: {source: nvidia/OpenCodeInstruct, limit: 20000}
steps: 300
prompt: {max_tokens: 1024}
rollout: {prompts: 32, group: 8, max_tokens: 512, no_signal: redraw}
optim: {lr: 2.0e-5, warmup: 10}
token_budget: 8192
sandbox: {timeout: 3}
eval: {data: auto, test: auto, every: 25}
checkpoint: {every: 25}
