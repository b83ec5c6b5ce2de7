"""Many sequences as one row with no padding, and the attention that keeps them apart.

The sequences form a prefix tree, laid out depth first. What they share (a system prompt, the group's prompt,
the equal start of two answers) is computed once, and each token sees exactly its ancestors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from redink.model import kernels

ATTENTION = "redink"

# (layer, query, key, value, scaling) -> output.
# In: (batch, heads, tokens, dim). Out: (batch, tokens, heads, dim).
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Hands a layer's attention to the `attend` that the model was called with."""
    extras = [name for name in ("sliding_window", "softcap", "s_aux") if options.get(name) is not None]
    if extras or mask is not None:
        raise NotImplementedError(f"its attention uses {extras[0] if extras else 'a mask of its own'}")
    return attend(module.layer_idx, query, key, value, options.get("scaling") or query.shape[3] ** -0.5), None


AttentionInterface.register(ATTENTION, _attention)


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differs = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differs, min(len(first), len(second)))


def plan_passes(sequences: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
    """Deal the sequences' indices into trees of at most `budget` tokens. A longer sequence goes alone."""
    passes: list[list[int]] = []
    size = 0
    for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i])):
        sequence = sequences[index]
        added = len(sequence) - shared_prefix(sequence, sequences[passes[-1][-1]]) if passes else 0
        if passes and size + added <= budget:
            passes[-1].append(index)
            size += added
        else:
            passes.append([index])
            size = len(sequence)
    return passes


class Tree:
    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        tokens: list[int] = []
        depths: list[int] = []
        paths: dict[int, list[int]] = {}
        previous: Sequence[int] = ()
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i])):
            sequence = sequences[index]
            shared = shared_prefix(sequence, previous)
            path = paths[index] = [*path[:shared], *range(len(tokens), len(tokens) + len(sequence) - shared)]
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            previous = sequence
        self.paths = [paths[index] for index in range(len(sequences))]  # where each sequence's tokens lie
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([depths], device=device)
        self._plan_blocks(np.array(depths), device)

    def _plan_blocks(self, depths: np.ndarray, device: torch.device) -> None:
        """Attention runs block by block, each over itself and its first token's ancestors."""
        nodes = np.arange(len(depths))
        last = np.zeros_like(nodes)  # the last descendant of each token
        for path in self.paths:
            last[path] = np.maximum(last[path], path[-1])
        self._last = torch.from_numpy(last).int()
        # Smaller blocks waste fewer products on masked pairs, but copy the ancestors' keys more often.
        size = max(96 if device.type == "cpu" else 1024, int(depths.max()) // 4)
        blocks = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        keys = [np.concatenate([np.flatnonzero(last[: block[0]] >= block[0]), block]) for block in blocks]
        self._block_size = size
        self._key_counts = [len(seen) for seen in keys]
        self._keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self._masks = [
            torch.from_numpy((seen <= block[:, None]) & (block[:, None] <= last[seen])).to(device)
            for block, seen in zip(blocks, keys, strict=True)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if kernels.serve_attention(query, key, value):
            return kernels.attend_tree(query, key, value, self._last, scaling)
        if self._masks[0].dtype == torch.bool:  # or each layer would convert, and keep, its own copy
            self._masks = [additive_mask(mask, value.dtype) for mask in self._masks]
        queries = query.to(value.dtype).transpose(1, 2).split(self._block_size, dim=1)
        keys, values = (
            states[0].transpose(0, 1).index_select(0, self._keys)[None].split(self._key_counts, dim=1)
            for states in (key.to(value.dtype), value)
        )
        outputs = [
            attend_masked(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scaling).transpose(
                1, 2
            )
            for q, k, v, mask in zip(queries, keys, values, self._masks, strict=True)
        ]
        return torch.cat(outputs, dim=1)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    if not query.is_cpu:  # the fused GPU kernels that take a mask want as many key heads as query heads
        key, value = (
            states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value)
        )
    return functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scaling, enable_gqa=query.is_cpu
    )
