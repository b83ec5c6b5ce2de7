"""The paged KV cache. A page holds one token, and counts the sequences that use it."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redink.rollout.requests import KeyValues

Ints = NDArray[np.int32]

SCRATCH = 0  # the page to which a batch's idle rows write


class Cached(NamedTuple):
    """Tokens that have been read, and the page of each."""

    tokens: Ints
    pages: Ints

    def pages_for(self, tokens: Ints) -> Ints:
        """The pages of what `tokens` starts with too."""
        length = min(len(self.tokens), len(tokens))
        differing = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return self.pages[: differing[0] if len(differing) else length]


class PagedCache:
    """Pages are handed out on the host. Work on the device is in order, so a freed page is free at once."""

    def __init__(self, empty: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """`empty` has each layer's keys and values with no pages: (0, heads, size)."""
        self.layers = dict(empty)
        self.page_bytes = sum(t.shape[1:].numel() * t.itemsize for layer in empty.values() for t in layer)
        self.size = self.free = 0  # in pages, without the scratch page
        self._users: Ints = np.zeros(1, np.int32)
        self._stack: Ints = np.zeros(0, np.int32)  # starts with the free pages
        self._pasts: dict[weakref.ref[KeyValues], Cached] = {}

    def grow(self, size: int) -> None:
        """Pages keep their numbers, but move in memory. Only one layer is held twice at a time."""
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = _lengthened(keys, size + 1), _lengthened(values, size + 1)
        added = np.arange(size, self.size, -1, dtype=np.int32)
        self._stack = np.concatenate([added, self._stack])
        self._users = np.pad(self._users, (0, len(added)))
        self.size, self.free = size, self.free + len(added)

    def allocate(self, count: int) -> Ints:
        assert count <= self.free
        self.free -= count
        pages = self._stack[self.free : self.free + count][::-1].copy()
        self._users[pages] = 1
        return pages

    def share(self, pages: Ints) -> None:
        self._users[pages] += 1

    def release(self, pages: Ints) -> None:
        self._users[pages] -= 1
        unused = pages[self._users[pages] == 0]
        self._stack[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)

    def save(self, cached: Cached) -> KeyValues:
        """Keeps the pages for as long as the result lives, unless they are needed."""
        self.share(cached.pages)
        past = KeyValues(len(cached.pages), {})
        self._pasts[weakref.ref(past)] = cached
        return past

    def find(self, past: KeyValues | None) -> Cached | None:
        return self._pasts.get(weakref.ref(past)) if past else None

    def sweep(self) -> None:
        """Release the pasts that nobody holds."""
        for dead in [past for past in self._pasts if past() is None]:
            self.release(self._pasts.pop(dead).pages)

    def make_room(self, count: int) -> bool:
        """Evict pasts until `count` pages are free: the newest first, since its next turn comes last."""
        if self.free < count:
            self.sweep()
        while self.free < count and self._pasts:
            self.release(self._pasts.popitem()[1].pages)
        return self.free >= count


def _lengthened(held: Tensor, pages: int) -> Tensor:
    # Zeros, because a masked NaN would still spoil plain attention's sum.
    longer = held.new_zeros(pages, *held.shape[1:])
    longer[: len(held)] = held
    return longer


def spare_memory(device: torch.device, wanted: int) -> int:
    """The bytes of a GPU that a cache may take, leaving room for a forward pass."""
    free, total = torch.cuda.mem_get_info(device)
    if free - total // 8 < 2 * wanted:  # taking back what PyTorch has cached is slow, so only if it matters
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    return max(free - total // 8, free // 2)
