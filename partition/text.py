"""Opens text files however they were saved: gzipped or not, in UTF-8, UTF-16 or Windows-1252."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x93NUMPY": "a NumPy array. Save it as a CSV or Parquet table",
}
_UTF8_LETTER = re.compile(rb"[\xc3-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding, self.lines = self._survey()

    def _survey(self) -> tuple[str, int]:
        """The encoding and about how many lines there are. One byte at the very end can decide, so read it all."""
        decoder, lines, since_break = codecs.getincrementaldecoder("utf-8")(), 0, 0
        encoding, bad_line, has_utf8 = "", 0, False
        with _decompressed(self.path) as stream:
            while block := stream.read(BLOCK_BYTES):
                encoding = encoding or self._encoding_from_start(block)
                breaks = block.count(b"\n") or block.count(b"\r")
                if encoding == "utf-8" and (not block.isascii() or decoder.getstate()[0]):
                    has_utf8 = has_utf8 or bool(_UTF8_LETTER.search(block))
                    try:
                        decoder.decode(block)
                    except UnicodeDecodeError as error:
                        bad_line = bad_line or lines + block.count(b"\n", 0, error.start) + 1
                        decoder.reset()
                lines, since_break = lines + breaks, 0 if breaks else since_break + len(block)
                if since_break >= MAX_LINE_BYTES:
                    raise InputError(f"{self.path}, line {lines + 1} is over 16 MiB, the limit. Is this a table?")
        if bad_line and has_utf8:
            raise InputError(f"{self.path}, line {bad_line} is not UTF-8, though other lines are. Save it as UTF-8.")
        return "cp1252" if bad_line or decoder.getstate()[0] else encoding or "utf-8", lines + 1

    def _encoding_from_start(self, start: bytes) -> str:
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{self.path} is {what}.")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" not in start[:4096]:
            return "utf-8"
        for encoding, high_bytes in (("utf-16-le", start[1:4096:2]), ("utf-16-be", start[:4096:2])):
            if high_bytes.count(0) > 0.7 * len(high_bytes):
                return encoding
        raise InputError(f"{self.path} is neither text nor Parquet. Save it as CSV.")

    def utf8(self) -> pa.NativeFile:
        return pa.transcoding_input_stream(_decompressed(self.path), self._encoding, "utf-8")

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

    def word_chunks(self, keep_blank: bool = False) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Line numbers and each line's words, without the lines that start with # or %."""
        for numbers, lines in self.line_chunks():
            lines = pc.utf8_trim_whitespace(lines)
            is_blank = pc.equal(lines, "")
            skip = pc.or_(pc.starts_with(lines, "#"), pc.starts_with(lines, "%"))
            keep = pc.invert(skip if keep_blank else pc.or_(skip, is_blank))
            words = pc.utf8_split_whitespace(pc.if_else(is_blank, None, lines).filter(keep))
            if len(words):
                yield numbers[np.asarray(keep)], words


def first_line(path: Path) -> str:
    """The start of a file's first line, cheaply, to tell formats apart."""
    with _decompressed(path) as stream:
        return str(stream.read(200).decode("utf-8-sig", errors="replace").partition("\n")[0])


def _decompressed(path: Path) -> pa.NativeFile:
    with open(path, "rb") as file:
        start = file.read(8)
    return pa.input_stream(path, next((name for magic, name in _COMPRESSION.items() if start.startswith(magic)), None))
