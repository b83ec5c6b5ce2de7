"""Run by the tests of several processes, alone or under torchrun: each case of a file, in turn."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

import redink
from redink.learn.optimizer import Optimizer
from redink.model.shards import gathered
from redink.parallel.team import Team


def run(case):
    """Trains, and returns what this process saw."""
    seen = {"gradients": [], "sharded": set(), "passes": 0, "padding": 0}
    update, backward = Optimizer._update, Team.backward

    def _update(self):
        weights = {name: p for name, p in self._parameters.items() if p.grad is not None}
        seen["gradients"].append({name: gathered(p.grad).clone() for name, p in weights.items()})
        seen["sharded"] |= {
            name for name, p in weights.items() if isinstance(p, DTensor) and p.to_local().numel() < p.numel()
        }
        update(self)

    def counted(self, loss):
        seen["passes"] += 1
        seen["padding"] += self._padding
        backward(self, loss)

    with mock.patch.object(Optimizer, "_update", _update), mock.patch.object(Team, "backward", counted):
        result = redink.train(**case)
    return seen | {"summary": result.summary, "path": str(result.path)}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    results = {name: run(case) for name, case in json.loads(file.read_text()).items()}
    torch.save(results, file.with_name(f"rank-{torch.distributed.get_rank()}.pt"))
