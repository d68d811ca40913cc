"""Opens text files, compressed or not, as UTF-8 streams and lines."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20
_SAMPLE_BYTES = 64 << 10
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x93NUMPY": "a NumPy array. Save it as a CSV or Parquet table",
}


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.lines, self.has_quotes = path, 1, False
        sample = self._survey()
        self.encoding = encoding or chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        self.is_utf8 = codecs.lookup(self.encoding).name in ("ascii", "utf-8", "utf-8-sig")

    def _survey(self) -> bytes:
        """Count the lines, and return the bytes around the first that is not ASCII, wherever that is."""
        sample, since_break = b"", 0
        with _decompressed(self.path) as stream:
            while block := stream.read(BLOCK_BYTES):
                for magic, what in _NOT_TEXT.items() if not sample else ():
                    if block.startswith(magic):
                        raise InputError(f"{self.path} is {what}.")
                if sample.isascii() and not (sample and block.isascii()):
                    start = max(int(np.argmax(np.frombuffer(block, np.uint8) > 127)) - 1024, 0) & ~1
                    sample = block[start : start + _SAMPLE_BYTES]
                breaks = block.count(b"\n") or block.count(b"\r")
                self.lines, since_break = self.lines + breaks, 0 if breaks else since_break + len(block)
                self.has_quotes = self.has_quotes or b'"' in block
                if since_break >= MAX_LINE_BYTES:
                    raise InputError(f"{self.path}, line {self.lines} is over 16 MiB, the limit. Is this a table?")
        return sample

    @contextmanager
    def utf8(self) -> Iterator[pa.NativeFile]:
        try:
            encoding = "utf-8" if self.is_utf8 else self.encoding
            with pa.transcoding_input_stream(_decompressed(self.path), encoding, "utf-8") as stream:
                yield stream
        except (UnicodeError, pa.ArrowInvalid) as error:
            if not isinstance(error, UnicodeError) and "UTF8" not in str(error):
                raise
            raise InputError(
                f"{self.path}{self._first_bad_line()} is not {self.encoding} text. Give the file's encoding with "
                "--encoding, or save it as UTF-8."
            ) from None

    def _first_bad_line(self) -> str:
        with io.TextIOWrapper(_decompressed(self.path), self.encoding, "replace") as lines:
            return next((f", line {number}" for number, line in enumerate(lines, 1) if "\ufffd" in line), "")

    def matching_lines(self, pattern: str) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Line numbers and lines that match a regular expression, in chunks that are not empty."""
        for numbers, lines in self.line_chunks():
            if (matches := np.asarray(pc.match_substring_regex(lines, pattern))).any():
                yield numbers[matches], lines.filter(matches)

    def line_chunks(self) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Line numbers and lines, blank ones too."""
        done, rest = 0, b""
        with self.utf8() as stream:
            while (block := stream.read(BLOCK_BYTES)) or rest:
                text = rest + block
                # A final CR may be half of a CRLF, so it waits for the next block.
                end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1 if block else len(text)
                text, rest = text[:end].replace(b"\r\n", b"\n").replace(b"\r", b"\n"), text[end:]
                if text:
                    text = text.removeprefix(b"" if done else codecs.BOM_UTF8).removesuffix(b"\n")
                    lines = pc.split_pattern(pa.array([text], pa.large_binary()), b"\n").flatten()
                    yield np.arange(done + 1, done + len(lines) + 1), lines.cast(pa.large_string())
                    done += len(lines)

    def first_lines(self, count: int) -> list[str]:
        found: list[str] = []
        for _, lines in self.line_chunks():
            found += lines[: count - len(found)].to_pylist()
            if len(found) == count:
                break
        return found

    def word_chunks(
        self, keep_blank: bool = False, keep_comments: bool = False
    ) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Line numbers and each line's words. A comment is a line that starts with # or %."""
        for numbers, lines in self.line_chunks():
            lines = pc.utf8_trim_whitespace(lines)
            is_blank = pc.equal(lines, "")
            keep = np.ones(len(lines), np.bool_) if keep_blank else ~np.asarray(is_blank)
            if not keep_comments:
                keep &= ~np.asarray(pc.or_(pc.starts_with(lines, "#"), pc.starts_with(lines, "%")))
            words = pc.utf8_split_whitespace(pc.if_else(is_blank, None, lines).filter(keep))
            if len(words):
                yield numbers[keep], words


def first_line(path: Path) -> str:
    """The start of a file's first line, cheaply, to tell formats apart."""
    with _decompressed(path) as stream:
        return str(stream.read(200).decode("utf-8-sig", errors="replace").partition("\n")[0])


def _decompressed(path: Path) -> pa.NativeFile:
    with open(path, "rb") as file:
        start = file.read(8)
    return pa.input_stream(path, next((name for magic, name in _COMPRESSION.items() if start.startswith(magic)), None))
