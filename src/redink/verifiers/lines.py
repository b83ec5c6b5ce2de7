"""From the rows and columns that tools report to offsets in the text."""

import re

_BREAK = re.compile(r"\r\n?|\n")  # Python's own; str.splitlines also breaks at form feeds and U+2028


def with_newlines(text: str) -> str:
    """`text` with one kind of line ending, in which every row and column stays what it was."""
    return _BREAK.sub("\n", text)


class Lines:
    """Rows count from 1 and columns from 0. A place beyond the end of its row stands for that end."""

    def __init__(self, text: str) -> None:
        self.rows = _BREAK.split(text)
        self._starts = [0, *(found.end() for found in _BREAK.finditer(text))]
        self._size = len(text)

    def offset(self, row: int, column: int) -> int:
        if row > len(self.rows):
            return self._size
        return self._starts[row - 1] + min(max(column, 0), len(self.rows[row - 1]))

    def offset_of_byte(self, row: int, column: int) -> int:
        """For syntax trees, whose columns count UTF-8 bytes."""
        if row <= len(self.rows) and not self.rows[row - 1].isascii():
            column = len(self.rows[row - 1].encode()[: max(column, 0)].decode(errors="ignore"))
        return self.offset(row, column)
