"""Tiny random classifiers and encoders, and preference pairs that they can learn."""

import random

import torch
from commands import write
from tiny import ARCHITECTURES, make_tokenizer
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_SHAPES = ARCHITECTURES | {
    "bert": _BERT,
    "roberta": _BERT,
    "mpnet": _BERT,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
}


def save_classifier(folder, architecture="llama", *, head=True, **settings):
    """Only `llama` has a chat template. Without a `head` it is a bare encoder."""
    tokenizer = make_tokenizer()
    if architecture != "llama":
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    common = ids | {"max_position_embeddings": 128, "initializer_range": 0.2}
    labels = {} if "id2label" in settings else {"num_labels": 1}
    config = AutoConfig.for_model(architecture, **(_SHAPES[architecture] | common | labels | settings))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        (AutoModelForSequenceClassification if head else AutoModel).from_config(config).save_pretrained(
            folder
        )
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_pairs(count, name="Q"):
    """Letters are preferred to digits, whatever their lengths."""
    draw = random.Random(name)

    def word(alphabet):
        return "".join(draw.choices(alphabet, k=draw.randint(3, 9)))

    return [{"prompt": f"{name}{n}?", "chosen": word("abc"), "rejected": word("123")} for n in range(count)]


def pair_recipe(model, folder, algorithm, **keys):
    files = {
        use: str(write(folder / f"{use}.jsonl", *make_pairs(24, use))) for use in ("train", "valid", "test")
    }
    return {
        "model": str(model),
        "algorithm": algorithm,
        "data": files["train"],
        "eval": {"data": files["valid"], "test": files["test"], "every": 4},
        "out": str(folder / "run"),
        "device": "cpu",
        "steps": 8,
        "rollout": {"prompts": 6},
        "lora": {"rank": 4, "alpha": 8},
        "optim": {"lr": 1e-2},
    } | keys
