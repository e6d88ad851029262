"""The formats in which `journalctl` prints each field of an entry on a line of its own.

Only the message is kept. The other fields include the engine's command line, with its keys.
"""

import re
from typing import NamedTuple, Protocol

from parsers.formats.journal_entry import read_entry
from parsers.patterns import regex

# Fri 2026-12-25 07:15:00.104729 UTC [s=2c13172a;i=1;b=0a1b;m=1;t=6637014fee500;x=4b2e3541]
_VERBOSE_HEADER = regex(r"\S{2,5} \d{4}-\d\d-\d\d [\d:.]{8,15} \S{1,6} \[s=[\w=;]{1,300}\]$")
#     _PID=812
_VERBOSE_FIELD = regex(r" {4}(?P<name>[A-Z_][A-Z\d_]{0,63})=")
# _PID=812   or, if the value is not one line of plain text, only the name
_EXPORT_FIELD = regex(r"(?P<name>[A-Z_][A-Z\d_]{0,63})(?:(?P<sign>=)|$)")
# 	"_PID" : "812",
_PRETTY_FIELD = regex(r'\t"[A-Z_][A-Z\d_]{0,63}" : ')
# The second byte of a length of 256 to 8191, unless it is a character that text can begin with.
_HIGH_BYTE = regex(r"[\x01-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\x1b(?!\[)")
_MARKS_OF_A_CUT = ("_LINE_BREAK=line-max", "CONTAINER_PARTIAL_MESSAGE=true")
_MAX_PRETTY_LENGTH = 1024 * 1024


class Piece(NamedTuple):
    text: str
    # The journal has cut the line, and the next entry goes on with it.
    is_partial: bool = False


class FieldReader(Protocol):
    def read(self, line: str) -> Piece | None:
        """Return the message's text, if the line has any. Raises `OtherFormatError`."""


class OtherFormatError(Exception):
    """The line is not part of an entry, so the log goes on in another format."""


def reader_for(line: str) -> FieldReader | None:
    """Return a reader for the format whose entries begin with this line, if there is one."""
    if line.startswith("__CURSOR=s="):
        return _Export()
    if _VERBOSE_HEADER.match(line):
        return _Verbose()
    return _Pretty() if _PRETTY_FIELD.match(line) else None


class _Verbose:
    """`-o verbose`, which indents a value's further lines as far as its first."""

    def __init__(self) -> None:
        self._field: re.Match[str] | None = None
        self._is_cut = False

    def read(self, line: str) -> Piece | None:
        if _VERBOSE_HEADER.match(line):
            self._field = None
            self._is_cut = False
            return None
        if field := _VERBOSE_FIELD.match(line):
            self._field = field
            self._is_cut |= line.startswith(_MARKS_OF_A_CUT, field.start("name"))
        elif self._field is None or not line.startswith(" " * self._field.end()):
            raise OtherFormatError
        if self._field["name"] != "MESSAGE":
            return None
        return Piece(line[self._field.end() :], self._is_cut)


class _Export:
    """`-o export`. A value that is not plain text follows its name and its length in binary."""

    def __init__(self) -> None:
        # The name of the binary field whose value comes next.
        self._announced: str | None = None
        # What has been read of that value's length, which may itself hold a line break.
        self._length = ""
        self._is_in_message = False
        self._is_cut = False

    def read(self, line: str) -> Piece | None:
        if self._announced is not None:
            return self._binary_value(line)
        if not line:
            return None
        field = _EXPORT_FIELD.match(line)
        if field is None:
            if self._is_in_message:
                return Piece(line)
            raise OtherFormatError
        self._is_in_message = False
        if not field["sign"]:
            self._announced = field["name"]
        elif field["name"] == "__CURSOR":
            self._is_cut = False
        elif field["name"] == "MESSAGE":
            return Piece(line[field.end() :], self._is_cut)
        self._is_cut |= line.startswith(_MARKS_OF_A_CUT)
        return None

    def _binary_value(self, line: str) -> Piece | None:
        if not (line or self._length):
            self._length = "\n"
            return None
        value = self._length + line
        self._is_in_message = self._announced == "MESSAGE"
        self._announced = None
        self._length = ""
        return Piece(_without_length(value), self._is_cut) if self._is_in_message else None


def _without_length(value: str) -> str:
    """The length has eight bytes, but its zeros are gone by now, which leaves one or two."""
    size = len(value[1:].encode(errors="replace"))
    if size == 256 * ord(value[0]):
        return value[1:]  # it was the low byte that was zero
    return value[2:] if size > 256 or _HIGH_BYTE.match(value, 1) else value[1:]


class _Pretty:
    """`-o json-pretty`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length = 0

    def read(self, line: str) -> Piece | None:
        if line == "{":
            return None
        if line.startswith("\t") and self._length < _MAX_PRETTY_LENGTH:
            self._lines.append(line)
            self._length += len(line)
            return None
        if line != "}":
            raise OtherFormatError
        fields = "".join(self._lines)
        self._lines = []
        self._length = 0
        entry = read_entry(f"{{{fields}}}")
        return Piece(entry.text, entry.is_partial)
