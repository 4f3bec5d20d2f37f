"""Streams the rows of a delimited text file, however it was saved."""

import contextlib
import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

_SEPARATORS = (",", ";", " ")
_LONGEST_LINE = 1 << 16


class InputError(Exception):
    """A fault in what the user gave. Its message is all that they need to see."""


def read_rows(path: Path, columns: int) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that isn't blank or a "# " comment.

    The separator is a tab if the first row has one. Otherwise it is the first of comma, semicolon
    and space to give that row `columns` cells or more.
    """
    separator = None
    for number, line in _read_lines(path):
        if line.strip(' \t,;"\n') and not line.startswith("# "):
            separator = separator or _find_separator(line, columns)
            yield number, _split(line, separator)


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise InputError(f"{path}: every rank reads the data, so it can't be a pipe")
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = "utf-16" if data.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
                while line := text.readline(_LONGEST_LINE):
                    number += 1
                    if len(line) == _LONGEST_LINE or "\0" in line:
                        raise InputError(f"{path}, line {number}: this is not a row of text")
                    yield number, line
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        place = f"{path}, after line {number}" if number else path
        raise InputError(f"{place}: {getattr(error, 'strerror', None) or error}") from None


def _find_separator(line: str, columns: int) -> str:
    if "\t" in line.strip() or line.count("\t") >= columns - 1:
        return "\t"
    return max(_SEPARATORS, key=lambda separator: min(len(_split(line, separator)), columns))


def _split(line: str, separator: str) -> list[str]:
    cells = line.split() if separator == " " else line.split(separator)
    if '"' in line:
        quoted = line.strip() if separator == " " else line
        with contextlib.suppress(csv.Error):  # Then the quote is part of a name.
            (cells,) = csv.reader([quoted], delimiter=separator, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in cells]
