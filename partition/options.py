"""The settings of one run of the partitioner."""

from typing import Literal

from pydantic import Field

from graphshard.partition.settings import Settings
from graphshard.partition.spec import Shares

MAX_PARTS = 4096


class PartitionOptions(Settings):
    parts: int = Field(ge=1, le=MAX_PARTS, description="How many parts to cut. A host can hold several.")
    split: Shares | None = Field(None, description="Draw train, val and test nodes in these shares: 0.6,0.2,0.2.")
    edge_split: Shares | None = Field(None, description="Draw train, val and test edges in these shares.")
    feature_dtype: Literal["float32", "float16"] = Field("float32", description="How features are stored.")
    seed: int = Field(0, ge=0, lt=2**31, description="Decides the cut and drawn splits.")
    force: bool = Field(False, description="Replace the parts in --out.")
