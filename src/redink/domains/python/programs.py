"""Whole programs from the other two kinds of answer: a completion, and a model's response."""

import re

from redink.domains.python.benchmarks import published_id
from redink.records import Task
from redink.verifiers.code import find_program


def starter(task: Task, completion: str) -> str:
    """The code that `completion` continues. After a prompt in prose, an unindented one stands alone."""
    if "starter" in task.data:
        return task.data["starter"]
    if not completion.lstrip("\r\n").startswith((" ", "\t")):
        return ""
    is_code = isinstance(task.prompt, str) and re.search(r"^(def|class) ", task.prompt, re.MULTILINE)
    head = task.prompt if is_code else task.data.get("signature", "")
    return head if not head or head.endswith("\n") else f"{head}\n"


def export(task: Task, response: str) -> dict[str, str]:
    """A sample as EvalPlus reads it."""
    program = find_program(response, entry_point=task.data.get("entry_point"))
    return {"task_id": published_id(task), "solution": program.text if program else ""}
