"""`--like`: the encoders and class names of an earlier graph, for the types of the same names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import EdgeSet, LabelKind, Labels, Manifest, NodeType, read_manifest
from graphshard.partition.targets.labels import NO_LABEL_NUMBERS, Chunks, LabelRows

Entry = TypeVar("Entry", NodeType, EdgeSet)


@dataclass(frozen=True)
class Earlier:
    """What one node type or edge set had. Without --like, both are None."""

    encoders: list[Encoder] | None = None
    labels: Labels | None = None
    origin: str = "the --like graph"

    def label_kind(self, given: LabelKind | None) -> LabelKind | None:
        return given or (self.labels.kind if self.labels else None)

    def renumbered(self, labels: LabelRows) -> LabelRows:
        """The labels with the earlier classes under their earlier numbers, and new ones after them."""
        if self.labels is None:
            return labels
        if labels.kind != self.labels.kind:
            raise InputError(
                f"The labels are {labels.kind}, and those of {self.origin} are {self.labels.kind}. Give the same "
                "label kind, or drop that flag."
            )
        if labels.kind == "regression":
            return labels
        number = {str(name): index for index, name in enumerate(self.labels.names)}
        new = [name for name in labels.names if str(name) not in number]
        remarks = list(labels.remarks)
        for name in [name for name in new if labels.kind == "class" and name in NO_LABEL_NUMBERS]:
            remarks.append(f"took {name} as no label, since {self.origin} has no such class.")
            new.remove(name)
        if new:
            listed = ", ".join(map(repr, new[:5]))
            remarks.append(f"{len(new):,} class(es) are not in {self.origin}, and come after its own: {listed}.")
        number |= {str(name): index for index, name in enumerate(new, len(number))}
        is_whole = all(isinstance(name, int) for name in (*self.labels.names, *new))
        names = [int(name) for name in number] if is_whole else list(number)
        places = np.array([*(number.get(str(name), -1) for name in labels.names), -1], np.int32)
        if not callable(labels.values):
            codes = places[labels.values]
            return replace(labels, names=names, values=codes, known=codes >= 0, remarks=remarks)

        def marks() -> Chunks:
            for start, cells in labels.chunks():
                step = max(1, cells.size // len(names))
                for at in range(0, len(cells), step):
                    wider = np.zeros((len(cells[at : at + step]), len(names)), np.uint8)
                    wider[:, places[:-1]] = cells[at : at + step]
                    yield start + at, wider

        return replace(labels, names=names, values=marks, remarks=remarks)


class Like:
    def __init__(self, folder: Path | None) -> None:
        self.manifest: Manifest | None = read_manifest(folder) if folder else None

    def node_type(self, name: str, is_encoded: bool) -> Earlier:
        if self.manifest is None:
            return Earlier()
        found = _named(self.manifest.node_types, name, "node type", is_encoded)
        return Earlier(found.features.encoders if found and found.features else [], found.labels if found else None)

    def edge_set(self, name: str, is_encoded: bool) -> Earlier:
        if self.manifest is None:
            return Earlier()
        found = _named(self.manifest.edge_sets, name, "edge table", is_encoded)
        return Earlier(found.features.encoders if found and found.features else [], found.labels if found else None)


def _named(entries: Sequence[Entry], name: str, what: str, is_needed: bool) -> Entry | None:
    found = next((entry for entry in entries if entry.name == name), None)
    if found is None and is_needed:
        raise InputError(
            f"The --like graph has no {what} {name!r} to take encoders from; it has "
            f"{', '.join(entry.name for entry in entries[:12])}. Use the same names, or drop --like."
        )
    return found
