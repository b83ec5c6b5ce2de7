"""Deciding whether the fast path computes exactly what a model does, and switching it on."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from redink.backends import Backend
from redink.backends.cudnn import without_cudnn_attention
from redink.backends.devices import rounds_coarsely
from redink.model.fusion import Fusion
from redink.model.head import explains_logits, find_head
from redink.model.packing import ATTENTION
from redink.model.positions import pin_frequencies, steady_length
from redink.model.scoring import PackedScorer, PlainScorer, Text
from redink.model.windows import mark_windows


class Unsupported(Exception):
    """The reason why a model must take the plain path."""


@without_cudnn_attention()
def enable_fast_path(
    model: Any, dtype: torch.dtype, backend: Backend, context_length: int | None, *, stack: bool = True
) -> Fusion:
    """Raises Unsupported, leaving the model as it was, unless it scores a probe as it did before."""
    _check_config(model, context_length)
    # Two branches of one prompt and an unrelated sequence, so that any leak between sequences shows.
    ids = torch.randint(
        model.get_input_embeddings().weight.shape[0], (3, 12), generator=torch.Generator().manual_seed(0)
    )
    first, second, third = ids.tolist()
    probe = [Text(tokens, range(1, 12)) for tokens in (first, first[:5] + second[5:], third)]
    with torch.no_grad(), ExitStack() as undo:
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # sdpa has no cap
        expected = PlainScorer(model).score(probe, 1.0).logprobs
        # The rounding of a 16-bit logit grows with its size.
        is_coarse = rounds_coarsely(model.dtype, backend.device)
        tolerance = 0.015 * max(10.0, -float(expected.mean())) if is_coarse else 1e-4
        try:
            if not explains_logits(find_head(model), model):
                raise NotImplementedError("it changes its logits in a way of its own")
            mark_windows(model)
            model.set_attn_implementation(ATTENTION)
            fusion = Fusion(model, dtype, backend, stack=stack)
            undo.callback(fusion.remove)
            undo.callback(fusion.experts.remove)
            gap = (PackedScorer(model, backend).score(probe, 1.0).logprobs - expected).abs().mean()
            if not gap <= tolerance:
                raise NotImplementedError(f"packing changes its log-probs by {gap:.2g}")
        except Exception as error:  # an unknown architecture can fail in any way
            known = isinstance(error, NotImplementedError)
            raise Unsupported(str(error) if known else f"packing fails with {error!r:.100}") from error
        undo.pop_all()
    pin_frequencies(model)
    return fusion


def _check_config(model: Any, context_length: int | None) -> None:
    """What a short probe would miss."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := layers - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {min(others)} layers")
    if (steady := steady_length(model.config)) and steady < (context_length or math.inf):
        raise Unsupported(f"a sequence may pass {steady:,} tokens, where its position encoding changes")
    if not model.is_backend_compatible() or getattr(model, "_is_stateful", False):
        raise Unsupported("its attention cannot be replaced")
