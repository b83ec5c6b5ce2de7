"""From a task's fields to what the judge is sent."""

import ast
import marshal
import warnings
from typing import Any, NamedTuple

from redink.errors import InputError
from redink.records import Task
from redink.verifiers.tests import suite, wire
from redink.verifiers.tests.calls import Cases, Expected
from redink.verifiers.tests.mbpp_inputs import RESTORE
from redink.verifiers.tests.oracles import ORACLES


class Plan(NamedTuple):
    sources: suite.Sources
    calls: list[tuple[Cases, Expected | None]]  # None: the reference's results
    scripts: list[tuple[str, str]]
    atol: float
    base: int  # how many base inputs an EvalPlus task has; 0 for any other


def check_task(task: Task) -> None:
    data = task.data

    def refuse(problem: str) -> InputError:
        return InputError(f"Task {task.id!r} {problem}")

    if not any(data.get(name) for name in ("tests", "check", "io", "inputs", "base_input")):
        raise refuse(
            "has no tests, so the 'tests' reward cannot grade it. "
            'Give it a field such as "tests": ["assert f(1) == 2"], or use another reward.'
        )
    for name in ("check", "inputs", "base_input"):
        if data.get(name) and not data.get("entry_point"):
            raise refuse(f"has '{name}' but no 'entry_point'. Name the function to call.")
        if data.get(name) and name != "check" and not data.get("solution"):
            raise refuse(f"has '{name}' but no 'solution', from which the expected results come.")
    tests = data.get("tests") or ()
    if isinstance(tests, str) or not all(isinstance(test, str) for test in tests):
        raise refuse("must give 'tests' as a list of code, such as [\"assert f(1) == 2\"].")
    pieces = {f"test {number}": test for number, test in enumerate(tests, 1)}
    for name, code in (pieces | {name: data.get(name) or "" for name in ("setup", "check")}).items():
        try:
            with warnings.catch_warnings(action="ignore"):
                body = suite.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise refuse(f"has a {name} that is not valid Python: {error}. Correct or remove it.") from None
        if name in pieces and all(map(_checks_nothing, body)):
            raise refuse(f"has a {name} that cannot fail: {code[:80]!r}. Write it as: assert f(1) == 2")


def _checks_nothing(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Tuple) and bool(node.test.elts)
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare | ast.Constant)


def plan(task: Task) -> Plan:
    data = task.data
    text = {name: data.get(name) or "" for name in ("check", "setup", "starter", "solution", "entry_point")}
    prompt = (
        task.prompt if isinstance(task.prompt, str) else "\n".join(str(m.get("content")) for m in task.prompt)
    )
    sources = suite.Sources(tests=tuple(data.get("tests") or ()), prompt=prompt, **text)
    atol = float(data.get("atol") or 0)
    calls: list[tuple[Cases, Expected | None]] = []

    def cases(inputs: list[Any], oracle: str, *, is_evalplus: bool = False) -> Cases:
        # Version 2 has no back-references, so equal inputs are equal bytes, as the cache's key needs.
        arguments = [marshal.dumps(list(call), 2) for call in inputs]
        return Cases(sources.entry_point, arguments, oracle, atol, is_evalplus)

    if base := data.get("base_input"):
        inputs = list(map(RESTORE.get(task.id, list), [*base, *(data.get("plus_input") or ())]))
        oracle = f"{task.id.lower().partition('/')[0]}/{sources.entry_point}"
        calls.append((cases(inputs, oracle if oracle in ORACLES else "same", is_evalplus=True), None))
    if data.get("inputs"):
        calls.append((cases(data["inputs"], "same"), None))
    io = data.get("io") or []
    if io and sources.entry_point:
        results = [wire.dumps(wire.to_tree(case["output"], wire.opaque)) for case in io]
        calls.append(
            (cases([case["input"] for case in io], "json"), Expected(results, {}, [0.0] * len(io), False))
        )
    scripts = [] if sources.entry_point else [(case["input"], case["output"]) for case in io]
    return Plan(sources, calls, scripts, atol, len(base or ()))
