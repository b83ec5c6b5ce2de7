"""A benchmark's file, fetched from its publisher once and checked against its published content."""

import gzip
import hashlib
import http.client
import io
import os
import tempfile
import urllib.request
import zlib
from pathlib import Path

from redink.errors import InputError
from redink.registry import Download
from redink.terminal import note

MAX_DOWNLOAD_BYTES = 200_000_000  # the largest benchmark, HumanEval+, unpacks to 8 MB
_TIMEOUT = 30  # seconds of silence


def cache_path(download: Download) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "redink" / "benchmarks" / download.sha256[:12] / download.url.rpartition("/")[2]


def cached(download: Download) -> Path:
    """The file in the cache, fetched first if it is missing or damaged."""
    path = cache_path(download)
    try:
        if path.is_file() and _digest(path.read_bytes()) == download.sha256:
            return path
        _store(path, _fetch(download))
    except OSError as error:
        raise InputError(
            f"cannot keep the download in {path.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return path


def _fetch(download: Download) -> bytes:
    note(f"Downloading {download.url}")
    by_hand = "get the file another way and give its path (to `redink eval`, as --data PATH)"
    try:
        with urllib.request.urlopen(download.url, timeout=_TIMEOUT) as response:
            content: bytes = response.read(MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise InputError(
            f"cannot download {download.url}: {cause}. Check the connection, or {by_hand}."
        ) from None
    if _digest(content) != download.sha256:
        raise InputError(
            f"what came from {download.url} is not the published file: it was cut off or changed. "
            f"Try again, or {by_hand}."
        )
    return content


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder of its own, since two commands may be fetching the same file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(content)
        partial.replace(path)


def _digest(content: bytes) -> str | None:
    """Of the unpacked content: the same file gzipped again has other bytes."""
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_DOWNLOAD_BYTES)
        except (OSError, EOFError, zlib.error):
            return None
    return hashlib.sha256(content).hexdigest()
