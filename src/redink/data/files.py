"""Rows from one file, whose kind is told by its content where its name leaves doubt."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from redink.data.csv_rows import csv_rows, find_header
from redink.data.json_rows import json_rows
from redink.data.rows import MAX_ROW_CHARS, Row, RowTest, too_long
from redink.data.text import TextFile, open_text
from redink.errors import InputError

TEXT_SUFFIX = ".txt"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
ROW_SUFFIXES = (*_JSON_SUFFIXES, *_CSV_SUFFIXES, ".parquet", ".arrow")

_JSON_START = re.compile(r'\s*(\[\s*(\{|\]|"[^\n]*"\s*[,\]])|\{\s*["}])')
_ARROW_BATCH = 64  # Arrow fails on a batch whose nested column passes 2 GB
_SAVED_DATASET_FILES = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")


def read_rows(path: Path, is_row: RowTest, notes: list[str]) -> Iterator[Row]:
    """Streams the rows of `path`, adding to `notes` what the user should know of how it was read."""
    kind = suffix(path)
    if kind in (".parquet", ".arrow") or _is_parquet(path):
        yield from _arrow_rows(path)
        return
    with open_text(path, notes) as file:
        head = file.peek(1 << 14)
        if kind in _JSON_SUFFIXES or _JSON_START.match(head):
            yield from json_rows(file, is_row)
        elif kind in _CSV_SUFFIXES or find_header(head.split("\n")[:1], is_row):
            yield from csv_rows(file, is_row)
        elif kind in (TEXT_SUFFIX, ""):
            yield from _prompt_lines(file)
        else:
            raise InputError(
                f"{path} is not a kind of file that redink reads. "
                "Give JSON Lines, JSON, CSV, parquet, or a .txt file with one prompt a line."
            )


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_under(folder: Path) -> list[Path]:
    """Every file in `folder` and below, in name order, less hidden ones and the index of a saved data set."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(path for path in found if path.name not in _SAVED_DATASET_FILES)


def locate(name: str | Path) -> Path | None:
    """The file or folder of this name, if there is one."""
    try:
        path = Path(name).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read {str(name)[:200]}: {getattr(error, 'strerror', error)}") from None


def not_found(name: str | Path) -> InputError:
    path = Path(name)
    beside = [other.name for other in path.parent.glob("*")]
    near = difflib.get_close_matches(path.name, beside, n=1)
    hint = f"Did you mean {path.parent / near[0]}?" if near else f"Paths are relative to {Path.cwd()}."
    return InputError(f"there is no file or folder {name}. {hint}")


def _is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False


def _prompt_lines(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if prompt := line.strip("\ufeff\x1a").strip():
            yield Row({"prompt": prompt}, f"{file.name}, line {number}")


def _arrow_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with path.open("rb") as file:
            if suffix(path) == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(batch_size=_ARROW_BATCH, use_threads=False)
            for batch in batches:
                for index, columns in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
                    number += 1
                    if batch.nbytes > MAX_ROW_CHARS and batch.slice(index, 1).nbytes > MAX_ROW_CHARS:
                        raise too_long(f"{path}, row {number}")
                    yield Row(columns, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read {path} at row {number + 1}: {str(error).strip()} If it is damaged, copy it again."
        ) from None
