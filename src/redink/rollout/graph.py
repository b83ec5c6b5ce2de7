"""The sampler for CUDA: continuous batching over a paged cache, with a CUDA graph for each batch size.

The host queues several tokens for every row, and only then reads the ones before, so the device never waits
for it. Tokens drawn after an answer's end are discarded.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from redink.core.resources import is_out_of_memory
from redink.core.terminal import note
from redink.model.fusion import Fusion
from redink.model.policy import Policy
from redink.rollout.batch import DecodeBatch, Download, Plan, Unread, cache_layout, prefill
from redink.rollout.cache import CACHE_TOKENS_PER_BUDGET_TOKEN
from redink.rollout.capture import CaptureHistory, Graphs
from redink.rollout.pages import Cached, Ints, PagedCache, spare_memory
from redink.rollout.requests import Completion, Sampler, SamplingParams, Scheduler

TOKENS_PER_STEP = 8
MAX_ROWS = 1024  # more are no faster
MAX_PREFILL = 8192  # tokens a pass, likewise
HEADROOM = 256  # a row is admitted only if all can then grow by this many tokens, so few are preempted


@dataclass
class _Known:
    """What is worth keeping from one step of training to the next."""

    layout: dict[int, tuple[Tensor, Tensor]]
    captures: CaptureHistory
    has_run_out: bool = False


_KNOWN: WeakKeyDictionary[Policy, _Known] = WeakKeyDictionary()


class GraphSampler(Sampler):
    """Off CUDA it takes the same steps, only without graphs."""

    def __init__(self, policy: Policy, fusion: Fusion) -> None:
        self._policy, self._fusion = policy, fusion

    @contextmanager
    def open(self, sampling: SamplingParams, *, max_running: int) -> Iterator[Scheduler]:
        policy = self._policy
        with ExitStack() as opened:
            with _running(policy):
                opened.enter_context(self._fusion.sampling())
                if policy not in _KNOWN:
                    # FSDP's hooks fork streams, which a graph cannot record.
                    can_capture = policy.device.type == "cuda" and not policy.group.sharded
                    _KNOWN[policy] = _Known(cache_layout(policy), CaptureHistory(can_capture))
            with closing(PagedScheduler(policy, sampling, max_running)) as scheduler:
                yield scheduler


@contextmanager
def _running(policy: Policy) -> Iterator[None]:
    """Only for a step: between steps, this thread runs users' environments."""
    on_device = torch.cuda.device(policy.device if policy.device.type == "cuda" else -1)
    # A graph must cast weights itself. Any thread that leaves an autocast frees all the cached casts.
    uncached = torch.autocast(policy.device.type, enabled=False, cache_enabled=False)
    with on_device, torch.inference_mode(), uncached, policy.autocast():
        yield


@dataclass
class _Limits:
    rows: int
    prefill: int  # tokens a pass
    pages: int | None  # None until the cache has taken all the memory that it may


class _Row:
    def __init__(self, completion: Completion, sampling: SamplingParams) -> None:
        self.completion, self.group = completion, hash(completion.context)
        self.context: Ints = np.array(completion.context, np.int32)
        self.end = len(self.context) + (completion.max_tokens or sampling.max_tokens)
        self.length = completion.length  # with the tokens that the device is still drawing
        self.place = 0  # in the batch
        self._pages: Ints = np.empty(self.end, np.int32)
        self._uniform: list[float] = []  # kept, so that a token drawn again is the same

    @property
    def tokens(self) -> Ints:
        return np.concatenate([self.context, np.array(self.completion.tokens, np.int32)])

    @property
    def pages(self) -> Ints:
        return self._pages[: self.length]

    def left(self, most: int) -> int:
        return min(most, self.end - self.length)

    def start(self, shared: Ints, own: Ints) -> None:
        self._pages[: self.length] = np.concatenate([shared, own])

    def advance(self, pages: Ints) -> Plan:
        """Take one more token for each of `pages`."""
        first, start = self.length - len(self.context), self.length
        self.length += len(pages)
        self._pages[start : self.length] = pages
        self._uniform += [self.completion.uniform() for _ in range(len(self._uniform), first + len(pages))]
        return Plan(self.pages, self._uniform[first : first + len(pages)])


class _Queued(NamedTuple):
    """Tokens that the host has not yet read."""

    rows: list[_Row]
    drawn: Download


class PagedScheduler:
    """When pages run out, the newest rows go back to wait, and are read again later."""

    def __init__(self, policy: Policy, sampling: SamplingParams, max_running: int) -> None:
        self._policy, self._sampling, self._known = policy, sampling, _KNOWN[policy]
        budget = policy.token_budget
        pages = None if policy.device.type == "cuda" else CACHE_TOKENS_PER_BUDGET_TOKEN * budget
        self._limits = _Limits(max(1, min(max_running, MAX_ROWS)), min(budget, MAX_PREFILL), pages)
        self._waiting: deque[_Row] = deque()
        self._running: list[_Row] = []  # those that hold pages, oldest first
        self._queued: _Queued | None = None
        self._longest = 0  # that any row may become
        self._asked = 0  # the pages that the cache last tried to have
        self._graphs = Graphs(policy.device, self._known.captures)
        self._reset()

    def _reset(self) -> None:
        """Start from nothing on the device."""
        self._graphs.clear()  # now, since the collector might otherwise destroy one during a later capture
        self.cache = PagedCache(self._known.layout)
        self._batch: DecodeBatch | None = None

    def close(self) -> None:
        self._reset()
        # Or each step's graphs would keep their pool, and a long-lived tensor could pin a block of the cache.
        torch.cuda.empty_cache()

    def submit(self, completions: Sequence[Completion]) -> None:
        # In this order, a context shares the most with the one before it.
        rows = [
            _Row(completion, self._sampling) for completion in sorted(completions, key=lambda c: c.context)
        ]
        self._waiting += rows
        self._longest = max([self._longest, *(row.end for row in rows)])

    def step(self) -> bool:
        """Queue several tokens for every running completion, and give them those of the step before."""
        if not (self._running or self._waiting):
            return False
        queued, has_run_out = None, False
        try:
            with _running(self._policy):
                queued = self._queue()
        except RuntimeError as error:  # cuBLAS, Triton and the driver each say it in their own way
            if not (is_out_of_memory(error) and self._shrink()):
                raise
            has_run_out = True  # the traceback holds tensors until this block ends
        self._collect()
        self._queued = queued
        if has_run_out:
            while self._running:
                self._preempt()
            self._reset()
            torch.cuda.empty_cache()  # or only PyTorch's own eager code could use what was freed
        return True

    def _queue(self) -> _Queued | None:
        if self._batch is None:
            self._batch = DecodeBatch(
                self._policy, self.cache, self._sampling, self._limits.rows, self._graphs
            )
        self._grow()
        while not self.cache.make_room(self._growth(TOKENS_PER_STEP)):
            if self._queued:
                self._collect()  # some may have ended
            else:
                self._preempt()
        unread = self._admit(self._batch.size)
        hidden = prefill(self._policy, self.cache, unread, self._limits.prefill) if unread else None
        rows = [row for row in self._running if row.left(1)]
        if not rows:
            return None
        self._batch.arrange([row.place for row in rows], hidden, [sequence.tokens for sequence in unread])
        for place, row in enumerate(rows):
            row.place = place
        plans = [row.advance(self.cache.allocate(row.left(TOKENS_PER_STEP))) for row in rows]
        return _Queued(rows, self._batch.decode(plans, self._longest))

    def _collect(self) -> None:
        if self._queued is None:
            return
        (rows, drawn), self._queued = self._queued, None
        columns = drawn.result()[:, :, : len(rows)].permute(2, 1, 0).tolist()
        for row, own in zip(rows, columns, strict=True):
            completion = row.completion
            for token, logprob, entropy in zip(*own, strict=True):
                if completion.stop:
                    break
                completion.append(int(token), logprob, entropy, self._sampling)
        for row in self._running:
            if row.completion.stop:
                if self._sampling.multi_turn:
                    tokens = row.tokens
                    row.completion.past = self.cache.save(Cached(tokens, row.pages[: len(tokens)].copy()))
                self.cache.release(row.pages)
        self._running = [row for row in self._running if not row.completion.stop]

    def _preempt(self) -> None:
        row = self._running.pop()
        self.cache.release(row.pages)
        row.length = row.completion.length
        self._waiting.appendleft(row)

    def _growth(self, tokens: int) -> int:
        """The pages that the running rows may need for this many more tokens."""
        return sum(row.left(tokens) for row in self._running)

    def _room(self) -> int:
        """How many rows may start. A prefill holds up the others, so it waits for an eighth of the batch."""
        room = self._limits.rows - len(self._running)
        return min(room, len(self._waiting)) if room >= min(self._limits.rows / 8, len(self._waiting)) else 0

    def _admit(self, first_place: int) -> list[Unread]:
        """Start rows, each from the longest prefix that is cached. Equal sequences are read once."""
        unread: list[Unread] = []
        if not (room := self._room()):
            return unread
        groups = {row.group: Cached(row.context, row.pages) for row in self._running}
        reserved = self._growth(HEADROOM)
        for _ in range(room):
            row = self._waiting[0]
            tokens, previous = row.tokens, Cached(*unread[-1][:2]) if unread else None
            if is_repeated := previous is not None and np.array_equal(previous.tokens, tokens):
                shared = unread[-1].pages
            else:  # at least the last token is read, for its hidden state
                known = previous, groups.get(row.group), self.cache.find(row.completion.past)
                prefixes = (cached.pages_for(tokens[:-1]) for cached in known if cached)
                shared = max(prefixes, key=len, default=tokens[:0])
            self.cache.share(shared)
            reserved += row.left(HEADROOM)
            if not self.cache.make_room(reserved + len(tokens) - len(shared)):
                self.cache.release(shared)
                break
            row.start(shared, self.cache.allocate(len(tokens) - len(shared)))
            if not is_repeated:
                unread.append(Unread(tokens, row.pages, len(shared)))
            row.place, row.completion.past = first_place + len(unread) - 1, None
            self._running.append(self._waiting.popleft())
        return unread

    def _grow(self) -> None:
        """Enough for all that can run now to reach their ends, if memory allows, and always for any one."""
        cache, limits = self.cache, self._limits
        is_full = limits.pages is not None and cache.size >= max(limits.pages, self._longest)
        if is_full or not (starting := list(islice(self._waiting, self._room()))):
            return
        cache.sweep()
        contexts = {row.group: row for row in starting}.values()
        pasts = (cache.find(row.completion.past) for row in contexts)
        need = sum(len(row.context) for row in contexts) - sum(len(past.pages) for past in pasts if past)
        need += sum(row.end - len(row.context) for row in starting) + self._growth(self._longest)
        if need <= cache.free and self._longest <= cache.size:
            return
        # Growing takes new graphs, so it leaves room for more turns.
        size = (cache.size - cache.free + need) * (2 if self._sampling.multi_turn else 1)
        size = max(size, cache.size * 5 // 4)
        if limits.pages is None:
            spare = spare_memory(self._policy.device, (size - cache.size) * cache.page_bytes)
            if (affordable := cache.size + spare // cache.page_bytes) < size:
                limits.pages = affordable
        size = max(size if limits.pages is None else min(size, limits.pages), self._longest)
        if size > cache.size:
            self._graphs.clear()
            self._asked = size
            cache.grow(size)

    def _shrink(self) -> bool:
        """Lower every limit, since whatever ran out of memory shared it with the rest. False at the least."""
        before, pages = self._limits, max(self._asked, self.cache.size)
        self._limits = _Limits(
            rows=max(1, before.rows * 2 // 3),
            prefill=max(1, before.prefill // 2),
            pages=max(self._longest, pages * 2 // 3),
        )
        self._asked = 0
        if not self._known.has_run_out:
            note("Sampling ran out of memory, and tries again with a smaller cache and batch.")
            self._known.has_run_out = True
        return self._limits != before
