"""Run by the tests of several processes, alone or under torchrun: each case of a file, in turn."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import zero_drill
from memory_limit import limit_memory
from torch.distributed.tensor import DTensor

import redink
from redink.learn.trainer import Trainer
from redink.parallel import zero
from redink.runs.live_report import LiveReport


def stored(tensors):
    """The entries in the memory behind these, which is more than theirs if they are views."""
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() // 4 for t in tensors}.values())


def run(case):
    """Trains, and returns what this process saw."""
    seen = {"gradients": [], "sharded": set(), "passes": 0, "padding": 0, "held": {}, "called": []}
    case, models, seen["failures"] = dict(case), [], []
    short_ranks, phase = case.pop("out_of_memory", ((), None))
    initialize, backward = Trainer.__init__, Trainer._backward

    def watched(self, *arguments):
        initialize(self, *arguments)
        models.append(self._model)
        if self._context.group.rank in short_ranks:
            seen["failures"] = limit_memory(
                self._model, lambda model: 100 * (model.token_budget < 100), phase
            )
        parallel, adam = self.optimizer.parallel, self.optimizer._adam
        adam.register_step_post_hook(lambda *_: record(parallel, adam))

    def record(parallel, adam):
        parts = {name: part for name, part in parallel.parts.items() if part.grad is not None}
        seen["gradients"].append({name: parallel.gather(name, p.grad).clone() for name, p in parts.items()})
        seen["sharded"] |= {
            name for name, p in parts.items() if isinstance(p, DTensor) and p.to_local().numel() < p.numel()
        }
        if isinstance(parallel, zero.Zero):
            moments = [state["exp_avg"] for state in adam.state.values()]
            gradients = [p.grad for p in (*parallel.weights.values(), *parts.values()) if p.grad is not None]
            seen["held"] = {"moments": stored(moments), "gradients": stored(gradients)}

    def counted(self, loss, is_dummy):
        seen["passes"] += 1
        seen["padding"] += is_dummy
        backward(self, loss, is_dummy)

    with mock.patch.object(Trainer, "__init__", watched), mock.patch.object(Trainer, "_backward", counted):
        try:
            result = redink.train(**case, callback=seen["called"].append)
        except redink.RedinkError as error:
            return seen | {"error": str(error)}
    return seen | {"summary": result.summary, "path": str(result.path), "budget": models[0].token_budget}


if __name__ == "__main__":
    # So that, as with a real model, a pass fills many buckets and some weights fit in none.
    zero._SETTINGS["zero_optimization"]["reduce_bucket_size"] = 1500
    LiveReport.write = lambda self: None  # which takes a third of a tiny run
    file = Path(sys.argv[1])
    os.fsync = os.fstat  # as in the tests' own process
    results = {}
    for name, case in json.loads(file.read_text()).items():
        gc.freeze()  # since DeepSpeed asks for full collections
        results[name] = run(case)
    results["drill"] = zero_drill.run_in_group()
    torch.save(results, file.with_name(f"rank-{torch.distributed.get_rank()}.pt"))
