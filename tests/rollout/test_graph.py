"""The CUDA sampler against the CPU's. Off CUDA it takes the same steps, only not as a graph."""

import functools
import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import family_policy, save_family
from tiny import save_tiny_model
from toy import disturb, make_policy

from redink.model.scoring import Text
from redink.rollout import batch, graph
from redink.rollout.fast import FastSampler
from redink.rollout.graph import GraphSampler, PagedScheduler
from redink.rollout.pages import SCRATCH, PagedCache
from redink.rollout.requests import Completion, SamplingParams

CONTEXTS = [(0, 5, 6, 7), (0, 5, 6, 7), (0, 9), tuple(range(2, 30)), (0, 5, 8)] * 2
SAMPLING = SamplingParams(max_tokens=37, stop_ids=frozenset(range(10, 18)))


@pytest.fixture(scope="module")
def policies(tiny_model):
    """For tests that change nothing in them."""
    return functools.cache(lambda *overrides: disturb(make_policy(tiny_model, *overrides)))


@pytest.fixture
def policy(policies):
    return policies("token_budget=4096")


def complete(sampler, policy, contexts=CONTEXTS, **settings):
    completions = [Completion(context=context, key=(n,)) for n, context in enumerate(contexts)]
    sampler(policy, policy.fusion).complete(completions, replace(SAMPLING, **settings))
    return completions


def assert_same(ours, theirs):
    assert [(c.tokens, c.stop) for c in ours] == [(c.tokens, c.stop) for c in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own.logprobs + own.entropies == pytest.approx(other.logprobs + other.entropies, abs=2e-4)


def assert_same_answers(policy, **settings):
    ours, theirs = (complete(sampler, policy, **settings) for sampler in (GraphSampler, FastSampler))
    assert_same(ours, theirs)
    return ours


def watch(monkeypatch, owner, name):
    """Gives a list that gains the arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.8},
        {"min_p": 0.2, "repetition_penalty": 1.5},
        {"temperature": 0, "repetition_penalty": 3.0},
    ],
)
def test_it_draws_the_same_answers_as_rows_leave_and_the_table_widens(policy, monkeypatch, settings):
    monkeypatch.setattr(batch, "MIN_WIDTH", 16)
    monkeypatch.setattr(graph, "MAX_ROWS", 9)
    assert_same_answers(policy, **settings)


def test_it_stays_within_the_positions_that_the_model_has(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2", max_position_embeddings=28 + 37)
    answers = assert_same_answers(make_policy(model, "token_budget=32"))
    assert {answer.stop for answer in answers} == {"end", "length"}


@pytest.mark.parametrize("family", ["Gemma 2", "gpt-oss", "DeepSeek-V3"])
def test_windows_caps_sinks_and_unlike_sizes_hold_when_a_prompt_takes_several_passes(tmp_path, family):
    assert_same_answers(family_policy(save_family(tmp_path, family), "token_budget=16"), max_tokens=12)


def test_the_device_has_its_next_tokens_before_the_host_reads_the_last(policy, monkeypatch):
    events, decode, result = [], batch.DecodeBatch.decode, batch.Download.result
    monkeypatch.setattr(batch.DecodeBatch, "decode", lambda *a: events.append("queue") or decode(*a))
    monkeypatch.setattr(batch.Download, "result", lambda self: events.append("read") or result(self))
    complete(GraphSampler, policy, [(0, 5)], max_tokens=3 * graph.TOKENS_PER_STEP, stop_ids=frozenset())
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


def test_what_contexts_share_is_read_and_stored_once(policy, monkeypatch):
    passes, system = watch(monkeypatch, batch, "_read"), tuple(range(20, 50))
    completions = [Completion(context=(*system, 3 + n % 2, 7), key=(n,)) for n in range(12)]
    with GraphSampler(policy, policy.fusion).open(SAMPLING, max_running=12) as scheduler:
        scheduler.submit(completions)
        scheduler.step()
        assert scheduler.cache.size - scheduler.cache.free == 30 + 2 * 2 + 12 * graph.TOKENS_PER_STEP
        assert scheduler.cache.size <= 2 * 32 + 12 * SAMPLING.max_tokens
    assert [[len(span) for _, span in pieces] for *_, pieces in passes] == [[32, 2]]


def test_the_batch_shrinks_as_answers_end(policy, monkeypatch):
    tokens = watch(monkeypatch, batch.DecodeBatch, "next_token")
    complete(GraphSampler, policy, [(0, 5)] * 20, max_tokens=80)
    sizes = [rows for _, rows, _ in tokens]
    assert sizes == sorted(sizes, reverse=True) and {*sizes} == {32, 16, 8}


def test_an_answer_can_be_continued_from_its_middle_without_reading_it_again(policy, monkeypatch):
    sampling, first = SamplingParams(max_tokens=10, multi_turn=True), Completion(context=(0, 5, 6), key=())
    with GraphSampler(policy, policy.fusion).open(sampling, max_running=2) as scheduler:
        scheduler.submit([first])
        while scheduler.step():
            pass
        passes, context = watch(monkeypatch, batch, "_read"), (*first.context, *first.tokens[:4], 9, 9)
        branches = [Completion(context=context, key=(n,), past=first.past) for n in range(2)]
        scheduler.submit(branches)
        while scheduler.step():
            pass
    assert [span for *_, pieces in passes for _, span in pieces] == [range(7, 9)]
    assert_same(branches, complete(FastSampler, policy, [context] * 2, max_tokens=10, stop_ids=frozenset()))


def assert_pages_are_accounted_for(scheduler):
    cache = scheduler.cache
    holders = [row.pages for row in scheduler._running] + [past.pages for past in cache._pasts.values()]
    users = np.bincount(np.concatenate([[], *holders]).astype(int), minlength=cache.size + 1)
    assert users[SCRATCH] == 0 and users.tolist() == cache._users.tolist()
    assert sorted(cache._stack[: cache.free]) == np.flatnonzero(users == 0)[1:].tolist()


def play(sampler, policy, seed, check=lambda scheduler: None):
    """Groups of episodes whose turns arrive at random times, and end by any of the three causes."""
    chance, timing = random.Random(seed), random.Random(seed)
    sampling = SamplingParams(max_tokens=26, stop_ids=frozenset(range(10, 14)), multi_turn=True)

    def turn(context, episode, number, past=None):
        own = random.Random(f"{seed} {episode} {number}")
        limits = {
            "max_tokens": own.choice([None, None, 1, 9]),
            "hits_stop_text": lambda ids: ids[-1] % 67 == 0,
        }
        return Completion(context=context, key=(seed, episode, number), past=past, **limits)

    prompts = [(0, 3, *chance.choices(range(20, 23), k=chance.randrange(12))) for _ in range(2)]
    due, playing, ended = [turn(prompts[episode % 2], episode, 0) for episode in range(6)], [], []
    with sampler(policy, policy.fusion).open(sampling, max_running=chance.choice([4, 6])) as scheduler:
        while due or playing:
            count = timing.choice([0, 1, len(due), len(due)])
            scheduler.submit(due[:count])
            playing, due = playing + due[:count], due[count:]
            scheduler.step()
            check(scheduler)
            for done in [completion for completion in playing if completion.stop]:
                playing.remove(done)
                ended.append(done)
                past, done.past, (_, episode, number) = done.past, None, done.key
                if number < episode % 3:
                    due.append(turn((*done.context, *done.tokens, 4, 5 + episode), episode, number + 1, past))
                del past
    return sorted(ended, key=lambda completion: completion.key)


def test_preemption_and_eviction_change_no_sample_and_lose_no_page(policy, policies, monkeypatch):
    monkeypatch.setattr(graph, "HEADROOM", graph.TOKENS_PER_STEP)
    preempted, found, find = watch(monkeypatch, PagedScheduler, "_preempt"), set(), PagedCache.find

    def finding(cache, past):
        found.update([find(cache, past) is not None] if past else [])
        return find(cache, past)

    monkeypatch.setattr(PagedCache, "find", finding)
    stops = set()
    for seed in range(4):
        ours = play(GraphSampler, policies("token_budget=4"), seed, assert_pages_are_accounted_for)
        assert_same(ours, play(FastSampler, policy, seed))
        stops |= {completion.stop for completion in ours}
    assert preempted and found == {True, False} and stops == {"end", "length", "stop_text"}


def test_every_page_is_free_once_nobody_holds_a_past(policy):
    caches = []
    play(GraphSampler, policy, 0, lambda scheduler: caches.append(scheduler.cache))
    caches[-1].sweep()
    assert caches[-1].free == caches[-1].size > 0


@pytest.mark.parametrize(
    ("owner", "name", "is_too_much"),
    [
        (PagedCache, "grow", lambda cache, size: size > 200),
        (batch, "_read", lambda policy, cache, pieces: sum(len(span) for _, span in pieces) > 16),
        (
            batch.DecodeBatch,
            "next_token",
            lambda batch, rows, width: rows > 8 and batch._places[0].max() > 38,
        ),
    ],
)
def test_it_shrinks_and_goes_on_when_memory_runs_out(policies, monkeypatch, owner, name, is_too_much):
    original, failures = getattr(owner, name), []
    words = {
        "grow": "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "_read": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED",
        "next_token": "Triton Error [CUDA]: out of memory",
    }

    def limited(*arguments):
        if is_too_much(*arguments):
            failures.append(name)
            raise RuntimeError(words[name])
        return original(*arguments)

    monkeypatch.setattr(owner, name, limited)
    assert_same_answers(policies("token_budget=32"))
    assert failures


@pytest.mark.parametrize(
    ("free_pages", "cached_pages", "size"), [(9000, 500, 407), (200, 140, 240), (90, 0, 65)]
)
def test_the_cache_takes_what_it_needs_or_what_is_free(policy, monkeypatch, free_pages, cached_pages, size):
    """An eighth of the card stays free, unless the longest answer needs it."""
    with GraphSampler(policy, policy.fusion).open(SAMPLING, max_running=10) as scheduler:
        page, free = scheduler.cache.page_bytes, [free_pages]
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (sum(free) * page, 800 * page))
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.append(cached_pages))
        scheduler._limits.pages = None  # as on a GPU
        scheduler.submit([Completion(context=context, key=()) for context in CONTEXTS])
        scheduler.step()
        assert (page, scheduler.cache.size) == (2 * 2 * 2 * 8 * 4, size)
        assert (len(free) == 1) == (size == 407)
        del free[1:]
    assert len(free) == 2  # closing gives it back


def test_it_gives_up_when_not_even_one_row_fits(policy, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(PagedCache, "grow", full)
    with pytest.raises(torch.OutOfMemoryError):
        complete(GraphSampler, policy)


def test_the_cache_is_freed_without_the_collector(policy):
    gc.disable()
    try:
        with GraphSampler(policy, policy.fusion).open(SAMPLING, max_running=1) as scheduler:
            scheduler.submit([Completion(context=(0, 5), key=())])
            scheduler.step()
            keys = weakref.ref(scheduler.cache.layers[0][0])
            assert keys().numel()
        assert keys() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("weights", ["lora.rank=4", "lora.rank=3", "lora=null"])
@pytest.mark.parametrize("sampler", [GraphSampler, FastSampler])
def test_bfloat16_logprobs_agree_with_the_trainers(policies, sampler, weights):
    policy = policies(weights, "dtype=bfloat16")
    answers = complete(sampler, policy)
    texts = [
        Text([*a.context, *a.tokens], [len(a.context) + n for n in range(len(a.tokens))]) for a in answers
    ]
    sampled = torch.tensor([logprob for answer in answers for logprob in answer.logprobs])
    assert (policy.score(texts, 1.0).logprobs.cpu() - sampled).abs().mean() < 0.05
