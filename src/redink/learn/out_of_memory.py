"""Going on with smaller passes when the device runs out of memory.

    for attempt in attempts(model):
        with attempt:
            result = run_all_passes()

A backward pass that dies has added to some gradients and not to others, so an attempt starts from its first
pass. That costs little, since the budget stays small afterwards. The passes belong in a function of their
own, whose tensors are then freed before the next attempt.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from redink.core.errors import RedinkError
from redink.core.resources import is_out_of_memory
from redink.model.budget import Budget
from redink.model.trainable import Pass, TrainableModel


class _OtherRanksError(Exception):
    """Holds each rank's failed pass, or None."""


def attempts(
    model: TrainableModel, discard: Callable[[], None] = lambda: None
) -> Iterator[AbstractContextManager[None]]:
    """Every rank calls this at once. `discard` drops what a failed attempt has left."""
    while True:
        failed: list[Pass] = []
        yield _attempt(model, failed)
        if not failed:
            return
        discard()
        _shrink(model, failed)
        gc.collect()  # a traceback's frames hold tensors, and each other
        torch.cuda.empty_cache()  # or Triton and cuBLAS could not use what was freed


def finish_passes(model: TrainableModel) -> None:
    """Before a rank joins any collective with its results, it learns here whether another starts again."""
    model.running = None
    if any(passes := model.group.all_gather(None)):
        raise _OtherRanksError(*passes)


@contextmanager
def _attempt(model: TrainableModel, failed: list[Pass]) -> Iterator[None]:
    try:
        yield
    except _OtherRanksError as error:
        failed += filter(None, error.args)
    except Exception as error:
        if model.running is None or not is_out_of_memory(error):
            raise
        if model.group.in_lockstep:  # the others are waiting for this rank inside a collective of the pass
            raise RedinkError(
                f"Out of memory in a pass of up to {model.running.tokens:,} tokens, which cannot be repeated "
                f"under parallel={model.group.mode}. Resume with token_budget={_half(model, model.running)} "
                "or gradient_checkpointing=true."
            ) from None
        failed += filter(None, model.group.all_gather(model.running))
    finally:
        model.running = None


def _shrink(model: TrainableModel, failed: Sequence[Pass]) -> None:
    """All ranks take the same budget, so that a checkpoint has one to store."""
    if whole := [own for own in failed if not own.can_split]:
        if model.budget.recompute or not model.may_recompute or not torch.is_grad_enabled():
            can_help = torch.is_grad_enabled() and not model.budget.recompute
            raise RedinkError(
                f"Out of memory with only one sequence or pair in a pass, of {whole[0].tokens:,} tokens. "
                f"{'Set gradient_checkpointing=true, lower' if can_help else 'Lower'} rollout.max_tokens or "
                "prompt.max_tokens, set quantization=4bit, or use a smaller model."
            )
        model.set_budget(Budget(model.token_budget, recompute=True))
        model.note("Out of memory with one sequence in a pass. Going on with gradient_checkpointing=true.")
    else:
        model.set_budget(Budget(min(_half(model, own) for own in failed), model.budget.recompute))
        model.note(f"Out of memory. Going on with smaller passes: token_budget={model.token_budget}.")


def _half(model: TrainableModel, failed: Pass) -> int:
    return max(1, min(failed.tokens, model.token_budget) // 2)
