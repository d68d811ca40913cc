"""The settings of one run of the partitioner."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from graphshard.common.settings import Settings, parse_size
from graphshard.errors import InputError
from graphshard.partition.config.sources import Files
from graphshard.partition.config.spec import GraphSpec, Shares, TableSpec, Text
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import FeatureDtype, LabelKind, Manifest

MAX_PARTS = 4096
Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value))), Field(gt=0)]


class InputOptions(TextOptions):
    """These describe a plain graph by themselves, or override what a graph's own files say."""

    edges: Files | None = Field(None, description="A table with `src` and `dst`: a file, a folder or a glob.")
    nodes: Files | None = Field(None, description="A table with `id`, and optionally `label` and `split`.")
    features: str | None = Field(None, description="A .npy or sparse .npz file, or column names with commas.")
    labels: str | None = Field(None, description="A .npy file, or a column's name.")
    label_kind: LabelKind | None = Field(None, description="By default, what the labels look like.")
    missing_label: Text | None = Field(None, description="The value that stands for no label, such as -1.")
    undirected: bool = Field(False, description="Store each distinct pair once in both directions.")
    reverse: bool = Field(False, description="Add a reverse edge type for each edge type.")
    reverse_of: dict[str, str] = Field(
        {}, description="NAME=OTHER: edge type NAME holds the reverses of OTHER's edges."
    )
    encode: Literal["auto"] | None = Field(None, description="Make features of all columns that have no other role.")
    text_model: str | None = Field(None, description="A sentence-transformers model for text: its name or folder.")
    like: Path | None = Field(None, description="Earlier parts, whose encoders, scales and class names are used again.")
    time: str | None = Field(None, description="The column that says when a row came to exist, or several with commas.")
    edge_label: str | None = Field(None, description="The column with each edge's label.")

    def missing_label_of(self, table: TableSpec) -> str | None:
        """--missing-label, or else the table's own setting. An empty text counts as given."""
        return table.missing_label if self.missing_label is None else self.missing_label


class PartitionOptions(Settings):
    parts: int = Field(ge=1, le=MAX_PARTS, description="How many parts to cut. A host can hold several.")
    split: Shares | None = Field(None, description="Divide the labelled nodes into train, val and test: 0.6,0.2,0.2.")
    edge_split: Shares | None = Field(None, description="Divide the edges into train, val and test in these shares.")
    split_by: Literal["random", "time", "source-time"] | None = Field(
        None,
        description="time trains on the earliest rows, and source-time on each source's earliest edges. "
        "By default time, where the rows have times, and else random.",
    )
    val_from: Text | None = Field(None, description="Split by time: validation begins at this time.")
    test_from: Text | None = Field(None, description="Split by time: the test period begins at this time.")
    method: Literal["auto", "metis", "random"] = Field("auto", description="auto coarsens a large graph for METIS.")
    assignment: Path | None = Field(None, description="A cut made elsewhere: each node's part, one a line.")
    memory: Size | None = Field(None, description="The memory budget, such as 4G. By default, what is free.")
    scratch: Path | None = Field(None, description="A folder for spilled edges. By default, beside --out.")
    feature_dtype: FeatureDtype | None = Field(
        None, description="How features are stored. By default float32, or as in the --like graph."
    )
    seed: int = Field(0, ge=0, lt=2**31, description="Decides the cut and drawn splits.")
    force: bool = Field(False, description="Replace the parts in --out.")

    @property
    def may_take_split_times(self) -> bool:
        """Whether the options leave the split to --val-from and --test-from."""
        return not (self.split or self.edge_split) and self.split_by in (None, "time")

    def stored_dtype(self, like: Manifest | None) -> FeatureDtype:
        """--feature-dtype, or else the narrowest type of features in the --like graph, whose manifest is `like`."""
        if self.feature_dtype or like is None:
            return self.feature_dtype or "float32"
        earlier = {kind.features.dtype for kind in like.node_types if kind.features}
        earlier |= {edge_set.features.dtype for edge_set in like.edge_sets if edge_set.features}
        if "int8" in earlier:
            return "int8"
        return "float16" if "float16" in earlier else "float32"

    @model_validator(mode="after")
    def _check(self) -> "PartitionOptions":
        if self.assignment and self.method != "auto":
            raise ValueError("Give --assignment or --method, not both")
        if (self.val_from or self.test_from) and not self.may_take_split_times:
            raise ValueError(
                "--val-from and --test-from make the split, so drop them, or drop --split, --edge-split and --split-by"
            )
        if self.split_by == "source-time" and (self.split or not self.edge_split):
            raise ValueError(
                "--split-by source-time splits edges: give --edge-split, such as 0.8,0.1,0.1, and no --split"
            )
        return self


class AllOptions(InputOptions, PartitionOptions):
    """What `partition` and `partition_graph` take."""

    def with_split_times_of(self, spec: GraphSpec) -> "AllOptions":
        """These options with graph.yaml's `val_from` and `test_from`, unless they ask for another split."""
        if not self.may_take_split_times:
            return self
        times = {"val_from": self.val_from or spec.val_from, "test_from": self.test_from or spec.test_from}
        if self.split_by == "time" and not any(times.values()):
            raise InputError(
                "--split-by time needs the shares or the times: give --split or --edge-split, such as 0.7,0.15,0.15, "
                "or --val-from and --test-from."
            )
        return self.model_copy(update=times)
