"""Candidates for the dense rule. Each keeps an answer's total and is `sequence` at strength 0."""

import torch


def focus(advantages, marked, strength):
    """Gather a failed answer's blame on its marked tokens, in proportion to how badly it did."""
    blame = (-marked).clamp(min=0)
    if not blame.any() or advantages.mean() >= 0:
        return advantages
    weights = (blame / blame.mean()).clamp(max=8)
    return advantages + strength * advantages.mean() * (weights - weights.mean())


def gated(advantages, marked, strength, group):
    """The shift, but only where some answer to the task did better than another: marks never teach alone."""
    if len({score for _, score in group}) == 1:
        return advantages
    return advantages + strength * (marked - marked.mean())


def divergence(advantages, strength, tokens, score, group):
    """Stress the token at which the answer parts from its closest peer that scored better, or else worse."""
    better = [peer for peer, other in group if other > score]
    peers = better or [peer for peer, other in group if other < score]
    if not peers:
        return advantages
    marked = torch.zeros(len(tokens))
    marked[min(max(_shared(tokens, peer) for peer in peers), len(tokens) - 1)] = -1 if better else 1
    return advantages + 4 * strength * (marked - marked.mean())


def _shared(first, second):
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
