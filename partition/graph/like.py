"""`--like`: the encoders and class names of an earlier graph, for the types of the same names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import EdgeSet, LabelKind, Labels, Manifest, NodeType, read_manifest
from graphshard.partition.targets.labels import NO_LABEL_NUMBERS, Chunks, LabelRows, class_key


@dataclass(frozen=True)
class Earlier:
    """What one node type or edge set had. Without --like, both are None."""

    encoders: list[Encoder] | None = None
    labels: Labels | None = None
    origin: str = "the --like graph"

    def label_kind(self, given: LabelKind | None) -> LabelKind | None:
        return given or (self.labels.kind if self.labels else None)

    def renumbered(self, labels: LabelRows, given_kind: LabelKind | None = None) -> LabelRows:
        """The labels with the earlier classes under their earlier numbers, and new ones after them.

        `given_kind` is the user's own --label-kind, which confirms that a new -1 is a class.
        """
        if self.labels is None:
            return labels
        if labels.kind != self.labels.kind:
            raise InputError(
                f"The labels are {labels.kind}, and those of {self.origin} are {self.labels.kind}. Give the same "
                "label kind, or drop that flag."
            )
        if labels.kind == "regression":
            return labels
        labels = with_classes_first(labels, self.labels.names)
        new = labels.names[len(self.labels.names) :]
        for number in NO_LABEL_NUMBERS:
            if number in new and labels.kind == "class" and not given_kind:
                raise InputError(
                    f"Some labels are {number}, and {self.origin} has no such class. If it stands for no label, give "
                    f"--missing-label {number}; if it is a new class, give --label-kind class."
                )
        if not new:
            return labels
        listed = ", ".join(map(repr, new[:5]))
        remark = f"{len(new):,} class(es) are not in {self.origin}, and come after its own: {listed}."
        return replace(labels, remarks=[*labels.remarks, remark])


def with_classes_first(labels: LabelRows, first: Sequence[int | str]) -> LabelRows:
    """The same labels, numbered so that the classes `first` come first, and the others follow in their order."""
    exact = {str(name): number for number, name in enumerate(first)}
    alike = {class_key(name): number for number, name in enumerate(first)}
    names: list[Any] = list(first)
    numbers = []
    for name in labels.names:
        number = exact.get(str(name), alike.get(class_key(name)))
        if number is None:
            number = len(names)
            names.append(name)
        numbers.append(number)
    if not all(isinstance(name, int) for name in names):
        names = [str(name) for name in names]

    if not callable(labels.values):
        new_number = np.array([*numbers, -1], np.int32)  # the last is that of a missing label
        return replace(labels, names=names, values=new_number[labels.values])
    return replace(labels, names=names, values=_WidenedMarks(labels.values, numbers, len(names)))


@dataclass(frozen=True)
class _WidenedMarks:
    """Multi-label rows, whose columns move to other `numbers` in rows of a new `width`."""

    narrow: Callable[[], Chunks]
    numbers: list[int]
    width: int

    def __call__(self) -> Chunks:
        for start, cells in self.narrow():
            step = max(1, cells.size // self.width)
            for offset in range(0, len(cells), step):
                piece = cells[offset : offset + step]
                wide = np.zeros((len(piece), self.width), np.uint8)
                wide[:, self.numbers] = piece
                yield start + offset, wide


class Like:
    """The manifest that --like names, if any."""

    def __init__(self, folder: Path | None) -> None:
        self.manifest: Manifest | None = read_manifest(folder) if folder else None

    def node_type(self, name: str, is_encoded: bool) -> Earlier:
        if self.manifest is None:
            return Earlier()
        return _earlier(self.manifest.node_types, name, "node type", is_encoded)

    def edge_set(self, name: str, is_encoded: bool) -> Earlier:
        if self.manifest is None:
            return Earlier()
        return _earlier(self.manifest.edge_sets, name, "edge table", is_encoded)


def _earlier(entries: Sequence[NodeType | EdgeSet], name: str, what: str, is_encoded: bool) -> Earlier:
    """What the entry called `name` had. A table that is to be encoded must have one."""
    for entry in entries:
        if entry.name == name:
            return Earlier(entry.features.encoders if entry.features else [], entry.labels)
    if is_encoded:
        raise InputError(
            f"The --like graph has no {what} {name!r} to take encoders from; it has "
            f"{', '.join(entry.name for entry in entries[:12])}. Use the same names, or drop --like."
        )
    return Earlier([])
