"""The layouts that theorems come in: rows with `name` and `code`, and `.v` files."""

import re
from collections.abc import Iterator
from pathlib import Path

from redink.data.chat import read_prompt
from redink.data.rows import MAX_ROW_CHARS, Row
from redink.data.text import open_text
from redink.domains.rocq.sentences import Sentence, split_sentences
from redink.domains.rocq.theorems import PROOF, STATEMENT, read_theorem, up_to_renaming
from redink.errors import InputError
from redink.records import Task
from redink.registry import Format
from redink.terminal import note

_ENDS = ("Qed.", "Defined.", "Admitted.", "Abort.")
_OTHERS_COLUMNS = ("tests", "test_list", "test", "reward_model")
_STATES_SOMETHING = re.compile(r"\bProof\s*\.|\b(?:Theorem|Lemma)\s+\S+[^.]*:")


def _is_theorem(row: Row) -> bool:
    if not row.has("code") or any(map(row.has, _OTHERS_COLUMNS)):
        return False
    # Beside a prompt, `code` may be a column for the user's own reward.
    if row.has("prompt") or row.has("messages"):
        return row.has("name") and str(row.get("code")).rstrip().endswith("Proof.")
    return row.has("name") or _STATES_SOMETHING.search(str(row.get("code"))) is not None


def _read_row(row: Row, number: str) -> Task:
    code = row.text("code").strip()
    try:
        theorem = read_theorem(code)
    except ValueError as error:
        raise row.error("code", f"{error}.") from None
    code = code.removesuffix("Admitted.").rstrip()
    name = row.id("name") or theorem.name
    data = row.without("prompt", "name", "code", "goal", "solution", "idea")
    data |= {"name": name, "code": code, "idea": row.optional_text("idea") or ""}
    given = {
        "goal": row.optional_text("goal"),
        "solution": row.optional_text("solution") or row.optional_text("proof"),
    }
    data |= {key: text for key, text in given.items() if text}
    prompt = read_prompt(row) if row.get("prompt") is not None else code
    return Task(id=row.id("id", "task_id") or name, prompt=prompt, data=data, domain="rocq")


FORMAT = Format(name="Rocq", matches=_is_theorem, read=_read_row)


def read_source_file(path: Path) -> Iterator[Row]:
    """A row for the theorem that is named as the file is or, if there is none, for every theorem."""
    notes: list[str] = []
    with open_text(path, notes) as file:
        source = file.read(MAX_ROW_CHARS)
    for line in notes:
        note(line)
    sentences = list(split_sentences(source))
    if sentences and sentences[-1].flaw and STATEMENT.search(source):  # Verilog's files end in .v too
        place = _place(path, source, sentences[-1])
        raise InputError(f"{place}: {sentences[-1].flaw}. Check that coqc reads the file.")
    # `Example two := 2.` is a definition.
    names = {
        index: named[1]
        for index, sentence in enumerate(sentences)
        if (named := STATEMENT.match(sentence.text))
        and not re.match(r"Example(?!.*\blet\b).*:=", sentence.words)
    }
    if not names:
        note(f"{path} states no Theorem or Lemma, and gives no task.")
    own = {index: name for index, name in names.items() if name == path.name.partition(".")[0]}
    for index, name in (own or names).items():
        yield Row({"name": name, **_cut(source, sentences[index:])}, _place(path, source, sentences[index]))


def _cut(source: str, sentences: list[Sentence]) -> dict[str, str]:
    """The source up to the `Proof.` of the first sentence, and the proof if the file has a whole one."""
    has_proof = len(sentences) > 1 and PROOF.fullmatch(sentences[1].text)
    start = sentences[1 if has_proof else 0].end
    fields = {"code": source[:start] + ("" if has_proof else "\nProof.")}
    # `Proof term.` needs no ending, so the next statement may come first.
    end = next((s for s in sentences[1:] if s.words in _ENDS or STATEMENT.match(s.text)), None)
    if end is not None and end.words in ("Qed.", "Defined."):
        fields["solution"] = source[start : end.start].strip()
    return fields


def _place(path: Path, source: str, sentence: Sentence) -> str:
    line = source.count("\n", 0, sentence.start) + 1
    return f"{path}, line {line}"


def identities(task: Task) -> list[str]:
    try:
        return [up_to_renaming(read_theorem(str(task.data.get("code"))))]
    except ValueError:  # a Task made in Python, which the reward will refuse
        return []
