"""A made-up run whose checkpoints hold a real adapter or real weights."""

import torch
from peft import LoraConfig, get_peft_model
from synthetic_runs import make_run
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = {"system": "Be brief.", "template": "Task: {prompt}", "opening": "```python\n", "stop": ["```"]}


def make_tuned_run(path, base, *, targets="all-linear", prompt=PROMPT):
    """The run's folder, and the model of its last checkpoint. With no `targets`, all weights differ."""
    make_run(path, steps=2, model=str(base), prompt=prompt, rollout={"max_tokens": 12})
    for step in (1, 2):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(step)
            model = AutoModelForCausalLM.from_pretrained(base)
            if targets:
                model = get_peft_model(model, LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM"))
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.1 * torch.randn_like(weight)
        checkpoint = path / "checkpoints" / f"step-{step:06d}"
        model.save_pretrained(checkpoint, save_embedding_layers=False)
        AutoTokenizer.from_pretrained(base).save_pretrained(checkpoint)
        (checkpoint / "optimizer.safetensors").write_bytes(b"not for export")
    return path, model.eval()
