"""What an agent may do and what it sees, and the short text that stands for an action."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_FILE = 100_000  # characters; the longest generated file has about 1,000
SEPARATOR = "=>"

# Each command's form as text, and the fields that it needs.
_COMMANDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "paper": ("paper", ()),
    "files": ("files", ()),
    "read": ("read FILE", ("file",)),
    "edit": (f"edit FILE\nOLD\n{SEPARATOR}\nNEW", ("file", "old", "new")),
    "write": ("write FILE\nTEXT", ("file", "new")),
    "set": ("set NAME VALUE", ("name", "value")),
    "undo": ("undo", ()),
    "test": ("test", ()),
    "run": ("run", ()),
    "logs": ("logs", ()),
    "submit": ("submit yes|no VALUE", ("reproduces", "value")),
}
HELP = (
    "Repair the repository, run it, and submit whether the claim holds, with the value you measured.\n"
    "One command a turn: paper, files, read FILE, set NAME VALUE, test, run, logs, undo, "
    f"submit yes|no VALUE, write FILE or edit FILE (then lines of OLD, {SEPARATOR}, NEW)."
)

_NUMBER = r"(?P<value>[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\.?"
_FILE = r"[ \t]+(?P<file>\S+)"
_ARGUMENTS = {
    "read": _FILE,
    "edit": rf"{_FILE}[ \t]*\n(?P<old>.*?)\n{SEPARATOR}[ \t]*(?:\n(?P<new>.*))?",
    "write": rf"{_FILE}[ \t]*\n(?P<new>.*)",
    "set": rf"[ \t]+(?P<name>\w+)[ \t=:]+{_NUMBER}",
    "submit": rf"[ \t]+(?P<reproduces>yes|no)[ \t,]+{_NUMBER}",
}
_FENCE = re.compile(r"^```\w*[ \t]*(?:\n|\Z)", re.MULTILINE)

_Name = Annotated[str, Field(max_length=200)]
_Text = Annotated[str, Field(max_length=MAX_FILE)]


class ReproAction(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    type: Literal["paper", "files", "read", "edit", "write", "set", "undo", "test", "run", "logs", "submit"]
    file: _Name | None = Field(None, description="for read, edit and write")
    old: _Text | None = Field(None, description="for edit: text that the file has exactly once")
    new: _Text | None = Field(None, description="for edit, what takes its place; for write, the whole file")
    name: _Name | None = Field(None, description="for set: a key of config.json")
    value: float | None = Field(None, description="for set, the new value; for submit, the measured metric")
    reproduces: bool | None = Field(None, description="for submit: whether the paper's claim holds")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if missing := [name for name in _COMMANDS[self.type][1] if getattr(self, name) is None]:
            raise ValueError(f"{self.type} needs {' and '.join(missing)}")
        return self


class ReproObservation(BaseModel):
    text: str = Field(description="all that a model is shown")
    refused: bool = Field(description="whether the last action was turned down, changing nothing")
    claim: float
    tolerance: float
    measured: float | None = Field(description="the metric of the repository as it is now, once it has run")
    runs_left: int
    steps_left: int


def read_action(fields: Any) -> ReproAction:
    """Raises a ValueError short enough to show to a model."""
    try:
        return ReproAction.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join([*(str(part)[:40] for part in first["loc"]), message]) + ".") from None


def parse_action(text: str) -> dict[str, Any]:
    text = _FENCE.sub("", text.replace("\r\n", "\n")).strip()
    word = re.split(r"\W", text, maxsplit=1)[0]
    command = word.lower()
    if command not in _COMMANDS:
        raise ValueError(f"Start with one of: {', '.join(_COMMANDS)}.")
    found = re.fullmatch(_ARGUMENTS.get(command, r"\.?"), text[len(word) :], re.DOTALL | re.IGNORECASE)
    if found is None:
        raise ValueError(f"Write only: {_COMMANDS[command][0]}")
    return read_action({"type": command, **found.groupdict("")}).model_dump(exclude_none=True)
