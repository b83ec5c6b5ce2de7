"""From a reward's entry in a recipe to its verifier."""

import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from redink.compat.trl import TrlVerifier
from redink.compat.verl import verl_verifier
from redink.config import RewardConfig, SandboxConfig
from redink.errors import InputError, suggest
from redink.plugins import load_function
from redink.registry import domains
from redink.verifiers.function import Caller, native_verifier
from redink.verifiers.protocol import Progress, Verifier

ENTRY_POINT_GROUP = "redink.rewards"

# By name, so that a reward's libraries load only when a recipe uses it.
_BUILT_IN = {
    "tests": "redink.verifiers.tests:make_tests_verifier",
    "syntax": "redink.verifiers.syntax:SyntaxVerifier",
    "lint": "redink.verifiers.lint:LintVerifier",
    "grammar": "redink.verifiers.grammar:GrammarVerifier",
    "dataflow": "redink.verifiers.dataflow:DataflowVerifier",
    "format": "redink.verifiers.format:FormatVerifier",
}


def make_verifier(
    name: str, reward: RewardConfig, sandbox: SandboxConfig, timeout: float, progress: Progress
) -> Verifier:
    options = reward.model_extra or {}
    use = reward.use
    if use is None:
        factories = _BUILT_IN | {k: v for domain in domains().values() for k, v in domain.rewards.items()}
        if name in factories:
            return load_function(factories[name])(options, sandbox)
        installed = {
            entry.name: entry.value for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        }
        if name not in installed:
            raise InputError(
                f"Unknown reward '{name}'. {suggest(name, factories | installed)} "
                f"For your own function, set rewards.{name}.use=FILE.py:FUNCTION"
            )
        use = installed[name]
    function = load_function(use)
    caller = Caller(name, timeout)
    try:
        return _adapt(function, options, caller, progress)
    except InputError:
        caller.close()
        raise


def _adapt(
    function: Callable[..., Any], options: Mapping[str, Any], caller: Caller, progress: Progress
) -> Verifier:
    """The three conventions are told apart by their parameters' names."""
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters:
        return verl_verifier(function, options, caller, progress)
    only_keywords = [p.kind for p in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    if only_keywords or parameters.keys() & {"prompts", "completions", "completion_ids"}:
        return TrlVerifier(function, options, caller, progress)
    return native_verifier(function, options, caller)
