"""Preference pairs, each read into a prompt with a `chosen` and a `rejected` answer as text."""

import re

from redink import registry
from redink.data.chat import Prompt, answer_text, read_completion, read_prompt
from redink.data.formats import VERL
from redink.data.rows import Row, decoded
from redink.errors import InputError
from redink.records import Message, Task
from redink.registry import Dropped, Format

_SIDES = ("chosen", "rejected")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
_EMPTY = Dropped("with an empty side")


def _matches(row: Row) -> bool:
    """A row that also has a check of its own, such as tests, keeps it."""
    others = (known for known in (*registry.formats(), VERL) if known is not PREFERENCES)
    return row.has(*_SIDES) and not any(known.matches(row) for known in others)


def _read(row: Row, number: str) -> Task | Dropped:
    for name in _SIDES:
        if not row.has(name):
            raise row.missing(name)
    if any(row.get(name) is None or row.get(name) == [] for name in _SIDES):
        return _EMPTY
    (prompt, chosen), (other_prompt, rejected) = (_read_side(row, name) for name in _SIDES)
    if not (chosen.strip() and rejected.strip()):
        return _EMPTY
    if prompt != other_prompt:
        return Dropped("whose sides differ before the last answer")
    if chosen.strip() == rejected.strip():
        return Dropped("whose two sides are identical")
    data = row.without("prompt", "messages", "completion", *_SIDES) | {"chosen": chosen, "rejected": rejected}
    data["completion"] = row.optional_text("completion") or chosen  # what sft teaches
    return Task(id=row.id("id", "task_id") or number, prompt=prompt, data=data)


def _read_side(row: Row, name: str) -> tuple[Prompt, str]:
    """All that comes before the side's last answer, and that answer."""
    if isinstance(message := decoded(row.get(name)), dict) and "role" in message:
        row = Row({**row.columns, str(row.spelling(name)): [message]}, row.place)
    side = read_completion(row, name)
    if isinstance(side, str):
        side = _dialogue(side) or [{"role": "assistant", "content": side}]
    before, answer = list(side[:-1]), answer_text(row, name, side[-1])
    if before and before[0]["role"] != "assistant":  # a whole conversation, of which `prompt` is a copy
        return before, answer
    if not (row.has("prompt") or row.has("messages")):
        raise InputError(
            f"{row.missing('prompt')} Without one, '{name}' must be a whole conversation: messages, or text "
            "that starts with 'Human:'."
        )
    prompt = read_prompt(row, "prompt" if row.has("prompt") else "messages")
    if isinstance(prompt, str) and (turns := _dialogue(prompt)):
        prompt = turns if turns[-1]["content"] else turns[:-1]  # less a bare "Assistant:"
        answer = answer.strip()
    if before:
        prompt = [*([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt), *before]
    return prompt, answer


def _dialogue(text: str) -> list[Message] | None:
    """The turns of a transcript as hh-rlhf writes it. None for other text."""
    start, *parts = _SPEAKER.split(text)
    if start or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == role:  # chat templates want the speakers to alternate
            said = f"{turns.pop()['content']}\n\n{said.strip()}"
        turns.append({"role": role, "content": said.strip()})
    # A transcript that ends on a question has an empty answer.
    return turns if turns[-1]["role"] == "assistant" else [*turns, {"role": "assistant", "content": ""}]


PREFERENCES = Format(name="preferences", matches=_matches, read=_read)
