"""Opens the files of a table. The workers of a group share the reading of their headers."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from graphshard.partition.config.sources import Frame, is_url
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.columnar import FrameFile, ParquetFile, ParquetLayout, plain, read_parquet_layout
from graphshard.partition.tables.delimited.reader import DelimitedFile
from graphshard.partition.tables.delimited.text_layout import Stretch, TextLayout, read_text_layout, survey
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.storage import delta
from graphshard.partition.tables.storage.copies import opened_by_all, require_same_files
from graphshard.partition.tables.storage.listing import find_files, locate, partition_values
from graphshard.partition.tables.storage.location import Location, open_binary, reading, size_of
from graphshard.partition.tables.table_file import (
    PartitionFile,
    TableFile,
)
from graphshard.partition.workers.group import Group

Partition = dict[str, pa.Scalar]  # the columns that a file's folders give
Answer = TypeVar("Answer")


def name_of_files(base: Path, patterns: list[str]) -> str:
    """What messages call the table in these files."""
    return ", ".join(pattern if is_url(pattern) else str(base / pattern) for pattern in patterns)


def open_files(
    base: Path, patterns: list[str], keys: list[str], header: list[str] | None, options: TextOptions, group: Group
) -> tuple[list[TableFile], list[str]]:
    """The files that `patterns` name, and remarks on what was skipped. The arguments are those of `Table`."""
    roots: list[Location] = []
    paths: list[Location] = []
    remarks: list[str] = []
    places = [locate(base, pattern) for pattern in patterns]
    if len(places) == 1:
        with reading(places[0]):
            is_delta = delta.is_delta(places[0])
        if group.any(is_delta):
            return _open_delta(places[0], group), remarks
    with opened_by_all(group):
        for pattern, place in zip(patterns, places, strict=True):
            with reading(place):
                root, found = find_files(base, pattern, remarks)
                roots.append(root)
                paths += [path for path in found if size_of(path) != 0]
    repeated = [path for path, count in Counter(paths).items() if count > 1]
    if repeated:
        remarks.append(f"{repeated[0]} is listed more than once, so its rows are read more than once.")
    require_same_files(name_of_files(base, patterns), paths, group)
    partitions = partition_values(roots, paths)
    files = _open_together(paths, partitions, keys, header, options, group)
    return list(map(_with_partition, files, partitions)), remarks


def _shared_out(group: Group, function: Callable[..., Answer], arguments: Sequence[tuple]) -> list[Answer]:
    """The result of `function` for each of `arguments`, on every worker. Each call is made by one of them."""
    own = [function(*arguments[index]) for index in group.share(len(arguments))]
    return [result for results in group.all_gather(own) for result in results]


def _open_together(
    paths: list[Location],
    partitions: list[Partition],
    keys: list[str],
    header: list[str] | None,
    options: TextOptions,
    group: Group,
) -> list[TableFile]:
    """Parquet and text files. The workers share the reading of their headers, and the survey of the text."""

    def read_layout(path: Location, partition: Partition) -> ParquetLayout | TextLayout:
        with reading(path):
            with open_binary(path, read_ahead=False) as stream:
                is_parquet = stream.read(4) == b"PAR1"
            if is_parquet:
                return read_parquet_layout(path)
            own_keys = [key for key in keys if not matching_columns(list(partition), key)]
            return read_text_layout(path, own_keys, header, options)

    def read_stretch(path: Location, layout: TextLayout, index: int) -> Stretch:
        with reading(path):
            return survey(path, layout, options, index)

    layouts = list(zip(paths, _shared_out(group, read_layout, list(zip(paths, partitions, strict=True))), strict=True))
    texts = [(path, layout) for path, layout in layouts if isinstance(layout, TextLayout)]
    wanted = [(path, layout, index) for path, layout in texts for index in range(layout.stretches)]
    stretches = iter(_shared_out(group, read_stretch, wanted))
    files: list[TableFile] = []
    for path, layout in layouts:
        if isinstance(layout, TextLayout):
            files.append(DelimitedFile(path, layout, list(islice(stretches, layout.stretches)), options))
        else:
            files.append(ParquetFile(path, layout))
    return files


def _with_partition(file: TableFile, partition: Partition) -> TableFile:
    """`file`, with the `partition` columns that its folders give, unless it stores them itself."""
    constants = [(name, value) for name, value in partition.items() if name not in file.names]
    if not constants:
        return file
    return PartitionFile(file, [*((name, index) for index, name in enumerate(file.names)), *constants])


def _open_delta(folder: Location, group: Group) -> list[TableFile]:
    """The files of a Delta table's latest version, each with all of the table's columns."""
    with opened_by_all(group), reading(folder):
        version = delta.latest_version(folder)
    paths = [entry.path for entry in version.files]
    require_same_files(str(folder), paths, group)
    if not version.files:
        return [FrameFile(Frame(version.schema.empty_table(), str(folder)))]

    def read_layout(path: Location) -> ParquetLayout:
        with reading(path):
            return read_parquet_layout(path)

    files: list[TableFile] = []
    for entry, layout in zip(version.files, _shared_out(group, read_layout, [(path,) for path in paths]), strict=True):
        indices = {name: index for index, name in enumerate(layout.names)}
        columns = []
        for field in version.schema:
            source = indices.get(version.stored_names[field.name])
            if field.name in entry.partition or source is None:  # a file may be older than a column
                value = entry.partition.get(field.name, pa.scalar(None, field.type))
                source = plain(pa.repeat(value, 1))[0]
            columns.append((field.name, source))
        files.append(PartitionFile(ParquetFile(entry.path, layout), columns, entry.is_kept))
    return files
