"""A run's copy of its `--labels` file, checked and in the stored form."""

import json
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Labels, Manifest, Split
from graphshard.server.tables import TableName, table_of_labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.store import LABELS_FILE, FileStore

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunLabels:
    """Two are equal if they give the same training, wherever their files were and however they were saved."""

    node_type: int
    labels: Labels
    columns: pa.Table  # `id`, `split`, `y` as the bytes of a stored label, and `ticks` if the labels have times
    rows: pa.Array = field(compare=False)  # each one's number in the user's file, and that file, for messages
    origin: str = field(compare=False)

    @property
    def ticks(self) -> np.ndarray:
        """Each label's time, if they have times."""
        return self.columns["ticks"].to_numpy()

    def values(self) -> np.ndarray:
        """The labels as the parts would store them, with a row for each."""
        table = table_of_labels(TableName("labels", self.node_type), self.labels)
        count = len(self.columns) * table.row_bytes // table.dtype.itemsize
        content = self.columns["y"].combine_chunks().buffers()[1]
        return np.frombuffer(content, table.dtype, count).reshape(-1, *table.row_shape)

    def applied_to(self, manifest: Manifest) -> Manifest:
        """The graph as the model knows it: with these labels in place of the node type's own."""
        kinds = list(manifest.node_types)
        labels = self.labels
        if labels.timed:
            is_training = self.columns["split"].to_numpy() == Split.TRAIN
            labels = labels.model_copy(update={"trained_until": int(self.ticks[is_training].max())})
        kinds[self.node_type] = kinds[self.node_type].model_copy(update={"labels": labels})
        return manifest.model_copy(update={"node_types": kinds})

    def as_target(self, config: TrainConfig, manifest: Manifest) -> tuple[TrainConfig, Manifest]:
        """The settings with these labels' node type as --target, and the graph with these labels."""
        target = [manifest.node_types[self.node_type].name]
        return config.model_copy(update={"target": target}), self.applied_to(manifest)

    def write(self, run: FileStore) -> None:
        about = {"node_type": self.node_type, "labels": self.labels.model_dump(), "origin": self.origin}
        metadata = {"graphshard": json.dumps({"format_version": _FORMAT_VERSION, **about})}
        table = self.columns.append_column("row", self.rows)
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(metadata), sink, write_page_checksum=True)
        run.write(LABELS_FILE, sink.getvalue().to_pybytes())

    @classmethod
    def read(cls, run: FileStore) -> "RunLabels":
        try:
            table = pq.read_table(pa.BufferReader(run.read(LABELS_FILE)), page_checksum_verification=True)
            about = json.loads(table.schema.metadata[b"graphshard"])
            if about["format_version"] > _FORMAT_VERSION:
                raise InputError(f"The run's {LABELS_FILE} is from a later graphshard. Upgrade graphshard.")
            columns = table.drop_columns("row").combine_chunks()
            rows = table["row"].combine_chunks()
            return cls(about["node_type"], Labels(**about["labels"]), columns, rows, about["origin"])
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"The run's {LABELS_FILE} is damaged. Restore it, or train into another --out.") from None
