"""Opens text files, compressed or not, as blocks of UTF-8 and as lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xopen import xopen

from graphshard.errors import InputError
from graphshard.partition.tables.storage.location import Location, open_binary

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20
ENCODING_SAMPLE_BYTES = 4 << 20
# The encodings that chardet may choose from, by its names for them, and the codec that reads each.
_CODECS = {
    "ascii": "utf-8",
    "utf-8": "utf-8",
    "UTF-8-SIG": "utf-8",
    "UTF-16": "UTF-16",
    "utf-16-le": "UTF-16LE",
    "utf-16-be": "UTF-16BE",
    "Windows-1252": "Windows-1252",
}
SQLITE_MAGIC = b"SQLite format 3\0"
SQLITE_ADVICE = "a SQLite database. Run `graphshard describe` on it, which writes a graph.yaml of its tables"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x93NUMPY": "a NumPy array. Save it as a CSV or Parquet table",
    SQLITE_MAGIC: SQLITE_ADVICE,
    b"ARROW1\0": "an Arrow (Feather) file. Save it as Parquet",
}

Lines = tuple[np.ndarray, pa.Array]  # line numbers, from 1, and what is on those lines


def open_text(path: Location, encoding: str | None = None) -> "TextFile":
    """The file, in `encoding` or in the one that its start shows. Raises an InputError for what is not text."""
    with _decompressed(path) as stream:
        sample = stream.read(ENCODING_SAMPLE_BYTES) + stream.readline(MAX_LINE_BYTES)
    for magic, what in _NOT_TEXT.items():
        if sample.startswith(magic):
            raise InputError(f"{path} is {what}.")
    return TextFile(path, encoding or _encoding_of(sample))


@dataclass(frozen=True)
class TextFile:
    """A whole file, or some lines of one that is not compressed. Lines have their numbers in the whole file."""

    path: Location
    encoding: str
    span: tuple[int, int] | None = None  # the bytes of those lines
    lines_before: int = 0

    @property
    def is_compressed(self) -> bool:
        with open_binary(self.path, read_ahead=False) as file, _decompressed(self.path) as stream:
            return file.read(64) != stream.read(64)

    def raw_blocks(self) -> Iterator[bytes]:
        """The bytes as they are, but decompressed."""
        with self._bytes() as stream:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")

    def blocks(self, skip_lines: int = 0) -> Iterator[bytes]:
        """The text as UTF-8, in blocks of lines. Each ends with a line break. `skip_lines` are the file's first."""
        with self._open() as stream:
            for _ in range(skip_lines - self.lines_before):
                self._rest_of_line(stream)
            for start in iter(lambda: stream.read(BLOCK_BYTES), ""):
                text = start + self._rest_of_line(stream)
                # Each of several files that were joined may have brought its byte order mark.
                text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                yield text.encode() if text.endswith(("\n", "\r")) else f"{text}\n".encode()

    def first_lines(self, count: int) -> list[str]:
        with self._open() as stream:
            lines = [self._rest_of_line(stream) for _ in range(count)]
        return [line.removeprefix("\ufeff").rstrip("\r\n") for line in lines if line]

    def line_chunks(self) -> Iterator[Lines]:
        """All lines, blank ones too."""
        done = self.lines_before
        for block in self.blocks():
            lines = split_lines(block)
            yield np.arange(done + 1, done + len(lines) + 1), lines
            done += len(lines)

    def matching_lines(self, pattern: str) -> Iterator[Lines]:
        """The lines that match a regular expression, in chunks that are not empty."""
        for numbers, lines in self.line_chunks():
            matches = np.asarray(pc.match_substring_regex(lines, pattern))
            if matches.any():
                yield numbers[matches], lines.filter(matches)

    def word_chunks(self, keep_blank: bool = False, keep_comments: bool = False) -> Iterator[Lines]:
        """Each line as a list of its words. A comment is a line that starts with # or %."""
        for numbers, lines in self.line_chunks():
            lines = pc.utf8_trim_whitespace(lines)
            is_blank = pc.equal(lines, "")
            keep = np.ones(len(lines), np.bool_) if keep_blank else ~np.asarray(is_blank)
            if not keep_comments:
                keep &= ~np.asarray(pc.or_(pc.starts_with(lines, "#"), pc.starts_with(lines, "%")))
            words = pc.utf8_split_whitespace(pc.if_else(is_blank, None, lines).filter(keep))
            if len(words):
                yield numbers[keep], words

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        if self.span is None:
            with _decompressed(self.path) as stream:
                yield stream
            return
        start, stop = self.span
        with open_binary(self.path, read_ahead=False) as file:
            file.seek(start)
            content = file.read(stop - start)
        yield io.BytesIO(content)

    @contextmanager
    def _open(self, errors: str = "strict") -> Iterator[IO[str]]:
        try:
            with self._bytes() as stream:
                yield io.TextIOWrapper(stream, self.encoding, errors, newline="")
        except UnicodeError:
            raise InputError(
                f"{self.path}{self._first_bad_line() if errors == 'strict' else ''} is not {self.encoding} text. "
                "Give the file's encoding with --encoding, or save it as UTF-8."
            ) from None

    def _first_bad_line(self) -> str:
        with self._open(errors="replace") as lines:
            numbered = enumerate(lines, self.lines_before + 1)
            return next((f", line {number}" for number, line in numbered if "\ufffd" in line), "")

    def _rest_of_line(self, stream: IO[str]) -> str:
        line = stream.readline(MAX_LINE_BYTES)
        if len(line) == MAX_LINE_BYTES:
            raise InputError(f"{self.path}, line {self._first_long_line()} is over 16 MiB, the limit. Is this a table?")
        return line

    def _first_long_line(self) -> int:
        with self._open() as stream:
            lengths = map(len, iter(lambda: stream.readline(MAX_LINE_BYTES), ""))
            numbered = enumerate(lengths, self.lines_before + 1)
            return next(number for number, length in numbered if length == MAX_LINE_BYTES)


def split_lines(block: bytes) -> pa.Array:
    """The lines of one of `TextFile.blocks`, without their line breaks."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = pc.split_pattern(pa.array([block], pa.large_binary()), b"\n").flatten()
    return lines[:-1].view(pa.large_string())


def first_line(path: Location) -> str:
    """The start of a file's first line, cheaply, to tell formats apart."""
    with _decompressed(path) as stream:
        return stream.read(200).decode("utf-8-sig", errors="replace").partition("\n")[0]


def _encoding_of(sample: bytes) -> str:
    name = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_CODECS)["encoding"]
    return _CODECS[name or "ascii"]


@contextmanager
def _decompressed(path: Location) -> Iterator[IO[bytes]]:
    with open_binary(path) as file, xopen(file, "rb", threads=0) as stream:
        yield stream
