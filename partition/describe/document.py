"""graph.yaml as text with comments. Names stay text there, and a file that was edited is not replaced."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from graphshard.common.files import write_atomically
from graphshard.common.yaml_files import MAX_YAML_BYTES
from graphshard.errors import InputError

_PLAIN = re.compile(r"[\w/.][\w/.|-]*")
_FIRST_LINE = "# Written by `graphshard describe`, which will not replace this file once you edit it. Checksum: {}\n"


@dataclass(frozen=True)
class Setting:
    """A key with a value, or with further settings."""

    key: str
    value: Any = None
    note: str = ""
    children: list["Setting"] = field(default_factory=list)
    is_comment: bool = False  # it is shown, and does not count


@dataclass(frozen=True)
class Document:
    preface: list[str]  # lines of comment
    settings: list[Setting]
    postscript: list[str]

    def content(self) -> dict[str, Any]:
        """The settings as `partition_graph` takes them, with absolute paths."""
        return _content(self.settings)

    def text(self, folder: Path) -> str:
        """The YAML, with paths that start from `folder`."""
        lines = [*map(_comment, self.preface), *_lines(self.settings, folder, ""), *map(_comment, self.postscript)]
        body = "".join(f"{line}\n" for line in lines)
        return _first_line(body.encode()) + body

    def write(self, out: Path, force: bool) -> None:
        require_replaceable(out, force)
        write_atomically(out, self.text(out.parent))


def require_replaceable(out: Path, force: bool) -> None:
    """Raise unless `out` is free, or is a file that `describe` wrote and nobody has changed, or `force` says so."""
    if not out.parent.is_dir() or out.is_dir():
        raise InputError(f"Cannot write {out}. Give --out a file's name, in a folder that exists.")
    if force or not out.exists():
        return
    with open(out, "rb") as file:
        first_line = file.readline(MAX_YAML_BYTES)
        rest = file.read(MAX_YAML_BYTES)
    if first_line and first_line != _first_line(rest).encode():
        raise InputError(
            f"{out} has been edited, or `describe` did not write it. Choose another --out, or replace it with --force."
        )


def _first_line(rest: bytes) -> str:
    return _FIRST_LINE.format(hashlib.sha256(rest).hexdigest()[:12])


def _content(settings: list[Setting]) -> dict[str, Any]:
    return {
        setting.key: _content(setting.children) if setting.children else _plain(setting.value, None)
        for setting in settings
        if not setting.is_comment
    }


def _plain(value: Any, folder: Path | None) -> Any:
    """`value` with its paths as text: relative to `folder` if they are near it, and else absolute."""
    if isinstance(value, list):
        return [_plain(item, folder) for item in value]
    if not isinstance(value, Path):
        return value
    path = value.parent.resolve() / value.name
    relative = os.path.relpath(path, folder.resolve()) if folder else None
    if relative is None or relative.startswith(("../../", "~")):
        return str(path)
    return relative


def _lines(settings: list[Setting], folder: Path, indent: str) -> Iterator[str]:
    for setting in settings:
        line = f"{_scalar(setting.key)}:"
        if not setting.children:
            line += f" {_flow(_plain(setting.value, folder))}"
        elif all(child.is_comment for child in setting.children):
            line = f"# {line}"
        if setting.note:
            line += f"  {_comment(setting.note)}"
        yield f"{indent}# {line}" if setting.is_comment else indent + line
        yield from _lines(setting.children, folder, f"{indent}  ")


def _flow(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return _scalar(value) if isinstance(value, str) else str(value).lower()


def _scalar(text: str) -> str:
    """The text as it is if any reader of YAML takes it for that, and else in quotes, on one line."""
    if _PLAIN.fullmatch(text) and yaml.safe_load(text) == text:
        return text
    return yaml.dump(text, default_style='"', allow_unicode=True, width=MAX_YAML_BYTES).rstrip("\n")


def _comment(text: str) -> str:
    """A line break in a name must not end the comment."""
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return f"# {printable}".rstrip()
