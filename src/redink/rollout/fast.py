"""The fast sampler.

A row of the batch stands for all the samples that are equal so far. A group starts as one row, from one
prefill; a row splits when its samples draw different tokens, and leaves when they finish. Waiting prompts
take the room that frees.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from redink.model.fusion import Fusion
from redink.model.packing import Tree, additive_mask, plan_passes
from redink.model.policy import Policy
from redink.model.scoring import run_trunk
from redink.rollout.draws import Completion, Sampling, draw_tokens

# A cached token takes far less memory than one in a training pass, which is what the budget counts.
CACHE_TOKENS_PER_BUDGET_TOKEN = 16

Row = list[Completion]


class FastSampler:
    def __init__(self, policy: Policy, fusion: Fusion) -> None:
        self._policy, self._fusion = policy, fusion

    @torch.inference_mode()
    def complete(self, completions: Sequence[Completion], sampling: Sampling) -> None:
        length = max(len(completion.context) for completion in completions) + sampling.max_tokens
        budget = self._policy.token_budget
        capacity = max(
            1, min(len(completions), CACHE_TOKENS_PER_BUDGET_TOKEN * budget // length, budget // 8)
        )
        waiting = deque(_first_rows(completions, capacity))
        cache = _Cache(capacity, length)
        rows: list[Row] = []
        head = self._policy.model.get_output_embeddings()
        with self._fusion.sampling(), self._policy.autocast():
            while rows or waiting:
                hidden = [self._decode(rows, cache)] if rows else []
                # Each sample is promised a row, since all may split. Prefills wait for enough room.
                room = capacity - sum(map(len, rows))
                admitted: list[Row] = []
                while waiting and len(waiting[0]) <= room and (admitted or 4 * room >= capacity):
                    admitted.append(waiting.popleft())
                    room -= len(admitted[-1])
                for indices in plan_passes([row[0].context for row in admitted], budget):
                    batch = [admitted[index] for index in indices]
                    hidden.append(self._prefill(batch, len(rows), cache))
                    rows += batch
                draw_tokens(head(torch.cat(hidden)), rows, sampling)
                rows = _regroup(rows, cache)

    def _prefill(self, rows: Sequence[Row], first_slot: int, cache: "_Cache") -> Tensor:
        device = self._policy.device
        tree = Tree([row[0].context for row in rows], device)
        nodes = torch.tensor([node for path in tree.paths for node in path], device=device)
        slots = torch.tensor(
            [first_slot + i for i, path in enumerate(tree.paths) for _ in path], device=device
        )
        positions = tree.positions[0, nodes]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
            cache.write(
                layer, slots, positions, key[0].transpose(0, 1)[nodes], value[0].transpose(0, 1)[nodes]
            )
            return tree.attend(layer, query, key, value, scaling)

        hidden = run_trunk(self._policy.model, tree.tokens, tree.positions, attend)
        return hidden[0, [path[-1] for path in tree.paths]]

    def _decode(self, rows: Sequence[Row], cache: "_Cache") -> Tensor:
        device = self._policy.device
        lengths = [_length(row) for row in rows]
        width = max(lengths)
        slots = torch.arange(len(rows), device=device)
        positions = torch.tensor(lengths, device=device) - 1
        mask = additive_mask(
            torch.arange(width, device=device) <= positions[:, None, None, None], self._policy.dtype
        )

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
            keys, values = cache.write(layer, slots, positions, key[:, :, 0], value[:, :, 0])
            count, heads, _, size = query.shape
            # Query heads that share a key head go in as several queries, so that its keys are read once.
            query = query.reshape(count, keys.shape[1], -1, size).to(keys.dtype)
            output = functional.scaled_dot_product_attention(
                query, keys[:count, :, :width], values[:count, :, :width], mask, scale=scaling
            )
            return output.reshape(count, 1, heads, -1)

        tokens = torch.tensor([[row[0].tokens[-1]] for row in rows], device=device)
        return run_trunk(self._policy.model, tokens, positions[:, None], attend)[:, 0]


class _Cache:
    """Keys and values by layer, each (rows, heads, length, size), allocated once."""

    def __init__(self, rows: int, length: int) -> None:
        self._rows, self._length = rows, length
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(
        self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            # Zeros, because a masked NaN would still spoil the sum.
            shape = (self._rows, key.shape[1], self._length)
            self._layers[layer] = (
                value.new_zeros(*shape, key.shape[2]),
                value.new_zeros(*shape, value.shape[2]),
            )
        keys, values = self._layers[layer]
        keys[slots, :, positions] = key.to(keys.dtype)
        values[slots, :, positions] = value
        return keys, values

    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self._layers.values():
            for states in layer:
                states[target, :, :length] = states[source, :, :length]


def _length(row: Row) -> int:
    return len(row[0].context) + len(row[0].tokens)


def _first_rows(completions: Sequence[Completion], capacity: int) -> list[Row]:
    by_context: dict[tuple[int, ...], Row] = {}
    for completion in completions:
        by_context.setdefault(completion.context, []).append(completion)
    # Prompts of like length run together, since attention reads as far as the longest row.
    groups = sorted(by_context.values(), key=_length)
    return [group[start : start + capacity] for group in groups for start in range(0, len(group), capacity)]


def _regroup(rows: Sequence[Row], cache: _Cache) -> list[Row]:
    """Split rows by the token just drawn and drop finished ones, with the least copying of the cache."""
    branches: dict[tuple[int, int], Row] = {}
    for slot, row in enumerate(rows):
        for completion in row:
            if completion.stop is None:
                branches.setdefault((slot, completion.tokens[-1]), []).append(completion)
    placed: dict[int, Row] = {}
    homeless = []
    for (slot, _), row in branches.items():
        if slot < len(branches) and slot not in placed:
            placed[slot] = row
        else:
            homeless.append((slot, row))
    # A free slot held a row with no branch left, so no copy overwrites the source of another.
    free = [slot for slot in range(len(branches)) if slot not in placed]
    for target, (source, row) in zip(free, homeless, strict=True):
        cache.copy(source, target, _length(row))
        placed[target] = row
    return [placed[slot] for slot in range(len(branches))]
