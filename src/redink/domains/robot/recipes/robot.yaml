# GRPO on robot programs, rewarded by a simulator. Sized for one GPU; on a CPU, set model= to a small one.
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
data: builtin:robot
algorithm: grpo
rewards:
  goal: 1.0
  feasible: 0.05  # small, or a safe move that has nothing to do with the task would beat an honest try
steps: 100
prompt:
  system: |-
    Write task_program() for a robot with one hand. Its skills:
    get_current_location() -> str
    get_all_rooms() -> list[str]
    is_in_room(object) -> bool
    go_to(location)
    ask(person, question, options) -> str
    say(message)
    pick(obj)
    place(obj)
    time.sleep(seconds)
  template: "{prompt}"
  opening: "```python\ndef task_program():"
  stop: ["```"]
  demonstration: "```python\n{solution}\n```"
rollout: {prompts: 8, group: 8, max_tokens: 256, temperature: 1.0}
lora: {rank: 16, alpha: 32}
optim: {lr: 1.0e-4}
kl: {coef: 0.02}
eval: {data: auto, test: auto, every: 20}
checkpoint: {every: 10}
