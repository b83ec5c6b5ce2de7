# GRPO on fixing Python programs over several turns. Sized for one GPU; on a CPU, set model= to a small one.
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
data: builtin:codefix
algorithm: grpo
env: {name: codefix, max_turns: 5, options: {max_steps: 5}}
steps: 100
prompt:
  system: |-
    You fix Python programs, one action a turn. A patch is the whole file or a unified diff in a code fence,
    or a line OLD => NEW for each piece of text to replace. After a patch the visible tests are run, and once
    they all pass, hidden tests decide. run_tests lists the visible tests. get_logs shows the code again.
rollout: {prompts: 8, group: 8, max_tokens: 256, temperature: 1.0}
lora: {rank: 16, alpha: 32}
optim: {lr: 1.0e-4}
kl: {coef: 0.02}
eval: {data: auto, test: auto, every: 20}
checkpoint: {every: 10}
sandbox: {timeout: 2}
