"""Reward functions written for verl: `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from redink.records import Attempt
from redink.verifiers.function import Caller, FunctionVerifier, is_async
from redink.verifiers.protocol import Progress, Verifier


def verl_verifier(
    function: Callable[..., Any], options: Mapping[str, Any], caller: Caller, progress: Progress
) -> Verifier:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(attempt: Attempt) -> Any:
        row = attempt.task.data
        arguments = {
            "data_source": row.get("data_source"),
            "solution_str": attempt.answer,
            "ground_truth": (row.get("reward_model") or row).get("ground_truth"),
            "extra_info": {"num_turns": None, "rollout_reward_scores": {}, **(row.get("extra_info") or {})},
        }
        return function(**{k: v for k, v in arguments.items() if takes_any or k in parameters}, **options)

    def score(result: Any) -> Any:
        if not isinstance(result, Mapping):
            return result
        for key, value in result.items():
            if key != "score" and isinstance(value, Real):
                progress.log(f"{caller.name}/{key}", float(value))
        return result["score"]

    async def judge_async(attempt: Attempt) -> Any:
        return score(await call(attempt))

    if is_async(function):
        return FunctionVerifier(judge_async, caller, is_async=True)
    return FunctionVerifier(lambda attempt: score(call(attempt)), caller, is_async=False)
