"""Turns a table's stored feature rows into the inputs that a model takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.layout import Layout
from graphshard.partition.store.manifest import Features
from graphshard.partition.store.scales import Scales
from graphshard.trainer.features.columns.codes import normalize_magnitudes, with_fixed_vectors
from graphshard.trainer.features.columns.widening import widen
from graphshard.trainer.runtime.device import to_device


@dataclass(frozen=True, eq=False)
class InputForm:
    """How one model reads one table of features.

    Attributes:
        stored: The table's features, in the graph that is read.
        layout: That of the model's columns.
        columns: The stored columns in the model's order, or None if they are in that order.
        dtype: Of the inputs.
        normalizes: Whether each row is scaled to an L1 norm of 1.
        keeps_codes: Whether the model embeds the codes of categories itself. If not, they become fixed vectors.
    """

    stored: Features
    layout: Layout
    columns: np.ndarray | None
    dtype: torch.dtype
    normalizes: bool
    keeps_codes: bool

    @cached_property
    def scales(self) -> Scales | None:
        return Scales.of(self.stored)

    @property
    def is_as_stored(self) -> bool:
        """Whether the inputs are the stored values, and all of them are magnitudes."""
        return self.columns is None and not self.normalizes and not self.layout.coded

    def inputs(self, rows: Tensor, empty: Callable[..., Tensor] = torch.empty) -> Tensor:
        """The inputs of stored `rows`, which it may overwrite. `empty` gives the memory that int8 is widened into."""
        if self.scales:
            rows = widen(rows, self.scales, empty(rows.shape, dtype=self.dtype))
        if self.columns is not None:
            rows = rows.index_select(1, to_device(self.columns, rows.device))
        rows = rows.to(self.dtype)
        if self.normalizes:
            normalize_magnitudes(rows, self.layout)
        return rows if self.keeps_codes else with_fixed_vectors(rows, self.layout)
