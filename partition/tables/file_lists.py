"""Finds the files of a table, and puts them in the order that their names mean."""

import glob
import re
from pathlib import Path

from graphshard.errors import InputError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")


def find_files(base: Path, pattern: str, remarks: list[str]) -> list[Path]:
    """The files that a path, a folder or a glob names. Adds to `remarks` what the user may not expect."""
    path = base / Path(pattern).expanduser()
    if path.is_dir():
        paths = sorted(path.iterdir())
    elif path.exists():
        paths = [path]
    else:
        paths = [
            base / name for name in sorted(glob.glob(str(Path(pattern).expanduser()), root_dir=base, recursive=True))
        ]
    # Spark and Hadoop leave _SUCCESS and .crc files beside the data.
    hidden = {found for found in paths if found != path and found.name.startswith((".", "_"))}
    if tables := sorted(f.name for f in hidden if f.name.removesuffix(".gz").lower().endswith(_TABLE_SUFFIXES)):
        remarks.append(
            f"{path}: skipped {', '.join(tables[:5])}, whose names start with _ or a dot. Rename any to keep."
        )
    paths = [found for found in paths if found not in hidden]
    if not paths:
        remedy = "Check the path." if base == Path() else "Paths in graph.yaml are relative to it."
        raise InputError(f"No file matches {path}. {remedy}")
    for found in paths:
        if not found.is_file():
            raise InputError(f"{found} is not a plain file. Name the table's files, with a glob if need be.")
    if _needs_number_order(paths):
        paths.sort(key=_by_number)
        remarks.append(f"{path}: read the files in the order of their numbers, {paths[0].name} to {paths[-1].name}.")
    return paths


def _by_number(path: Path) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(path)))]


def _needs_number_order(paths: list[Path]) -> bool:
    """Whether two names that differ only in their numbers, as nodes_10 and nodes_2 do, are out of order.

    Other names, such as hashes, stay in plain order, which is how pandas and Arrow read them.
    """
    last: dict[tuple[str | int, ...], list[str | int]] = {}
    for key in map(_by_number, paths):
        if key < last.get(words := tuple(key[::2]), key):
            return True
        last[words] = key
    return False
