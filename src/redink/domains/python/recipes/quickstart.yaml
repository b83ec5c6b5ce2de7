# A first run that learns on a laptop: the easiest generated list tasks, and short answers.
extends: python
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {source: "builtin:python", where: {family: lists, level: 1}}
steps: 30
prompt:
  system: You write short Python functions.
rollout: {prompts: 6, group: 8, max_tokens: 64}
optim: {lr: 3.0e-4}
kl: {coef: 0.0}
eval: {data: auto, test: auto, every: 10}
sandbox: {timeout: 1}
