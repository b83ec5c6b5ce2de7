"""What an algorithm declares: its loss, what that loss reads, and its defaults for the recipe."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from redink.core.errors import InputError, suggest
from redink.objectives.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor

TrainerName = Literal["rl", "supervised", "preference", "reward-model"]
Need = Literal["old_logprobs", "reference", "values", "teacher"]

_OFFERED: dict[str, Sequence[str]] = {
    "rl": get_args(Need),
    "supervised": ("reference", "teacher"),
    "preference": ("reference", "teacher"),
    "reward-model": (),
}


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The recipe's keys that a loss may read."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    ratio: str = "token"
    beta: float = 0.1  # dpo.beta
    teacher_weight: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)  # the objective's own


@dataclass(frozen=True, kw_only=True)
class Objective:
    # Returns "loss", with one entry per token, or per pair for the two trainers that take pairs. Those also
    # return the "chosen" and "rejected" rewards. The mean of any other entry is logged under its name.
    loss: Callable[[Batch, LossSettings], Mapping[str, Tensor]]
    trainer: TrainerName = "rl"  # the step that runs it, and so the data that it learns from
    # The columns that it reads. In RL the loss always has the old log-probs, and `prepare` if named here.
    needs: Collection[Need] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # by dotted recipe key
    options: Mapping[str, Any] = field(default_factory=dict)  # its own settings, which `loss.options` changes
    learning_rates: tuple[float, float] = (3e-4, 1e-6)  # for an adapter, and for all weights
    # In RL: from a group's scores to its advantages, in place of the group estimators.
    advantage: Callable[[list[float]], Sequence[float]] | None = None
    # In RL: columns for the step's whole batch, in place of everything that makes "advantages". The batch
    # then also holds the answers that have no score.
    prepare: Callable[[Batch, LossSettings], Mapping[str, Tensor]] | None = None
    # In RL: a minibatch's "weights", in place of `loss.normalize`, and perhaps its "entropy_weights".
    weigh: Callable[[Batch, LossSettings], Mapping[str, Tensor]] | None = None
    # In RL, with a teacher: the advantages that the loss gets and the run records, from the reward's. It may
    # read the old log-probs, and must leave a token that is not "taught" as it is.
    distill: Callable[[Batch, LossSettings], Tensor] | None = None
    # In RL: the loss is zero wherever the advantage is, so such answers need no backward pass.
    skips_zero_advantage: bool = False

    def __post_init__(self) -> None:
        if self.trainer not in _OFFERED:
            raise InputError(f"There is no trainer '{self.trainer}'. {suggest(self.trainer, _OFFERED)}")
        if self.distill and (self.trainer != "rl" or "teacher" not in self.needs):
            raise InputError("An objective with `distill` must be for the rl trainer, and need 'teacher'.")
        offered = _OFFERED[self.trainer]
        if unmet := [need for need in self.needs if need not in offered]:
            raise InputError(
                f"The objective needs '{unmet[0]}', and the {self.trainer} trainer offers "
                f"{', '.join(offered) or 'only scores'}."
            )
