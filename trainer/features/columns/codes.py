"""Turns the codes of categories and tags in stored rows into vectors: learned ones, or fixed ones for any model."""

import torch
from torch import Tensor, nn

from graphshard.partition.store.encoders import CODE_BASE, CODE_WIDTH
from graphshard.partition.store.layout import CodedColumn, Layout, layout_of
from graphshard.partition.store.manifest import Features

_WORD = 2**32 - 1
# Stored models depend on the fixed vectors, so these must never change. Odd, so that no two codes get the same one.
_MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)


class ColumnEmbeddings(nn.Module):
    """From stored rows to a model's inputs, with a learned vector for each code. A row's tags are summed.

    The vectors start at zero, so a value that training never reaches is read like an unseen one. For a table without
    codes this has no weights, and returns its input.

    Attributes:
        width: Of the rows that it returns. 0 for a table without features.
    """

    def __init__(self, features: Features | None, most_codes: int = CODE_BASE**3, is_fixed: bool = False) -> None:
        """In each column, only the `most_codes` commonest values get a vector. With `is_fixed`, none is learned."""
        super().__init__()
        self._layout = layout_of(features) if features else Layout(0, [], [], [])
        self.width = self._layout.input_width
        self.has_codes = bool(self._layout.coded)
        learned = [] if is_fixed else self._layout.coded
        self.vectors = nn.ParameterList(
            nn.Parameter(torch.zeros(min(column.largest_code, most_codes) + 1, CODE_WIDTH)) for column in learned
        )

    def forward(self, rows: Tensor) -> Tensor:
        if not self.vectors:
            return with_fixed_vectors(rows, self._layout)
        pieces = [_magnitudes(rows, self._layout)]
        for column, vectors in zip(self._layout.coded, self.vectors, strict=True):
            codes = _codes(rows, column)
            codes = codes * (codes < len(vectors))
            pieces.append(nn.functional.embedding_bag(codes, vectors, mode="sum", padding_idx=0).to(rows.dtype))
        return torch.cat(pieces, 1)


def with_fixed_vectors(rows: Tensor, layout: Layout) -> Tensor:
    """As `ColumnEmbeddings`, but each code's vector is a fixed pattern of signs, of length 1."""
    if not layout.coded:
        return rows
    pieces = [_magnitudes(rows, layout)]
    for column in layout.coded:
        signs = rows.new_zeros((len(rows), CODE_WIDTH))
        for codes in _codes(rows, column).unbind(1):
            signs += _signs(codes).to(rows.dtype)
        pieces.append(signs * CODE_WIDTH**-0.5)
    return torch.cat(pieces, 1)


def normalize_magnitudes(rows: Tensor, layout: Layout) -> None:
    """Scale each stored row to an L1 norm of 1, in place. Its codes do not count, and stay as they are."""
    norms = torch.linalg.vector_norm(_magnitudes(rows, layout), 1, dim=1, keepdim=True).clamp_(min=1e-12)
    for span in layout.plain_spans:
        rows[:, span].div_(norms)


def _magnitudes(rows: Tensor, layout: Layout) -> Tensor:
    if not layout.coded:
        return rows
    return torch.cat([rows[:, span] for span in layout.plain_spans], 1)


def _codes(rows: Tensor, column: CodedColumn) -> Tensor:
    """The column's codes, as integers of shape (rows, slots)."""
    digits = rows[:, column.span].long().unflatten(1, (column.slots, column.digits))
    codes = digits[..., 0]
    for place in range(1, column.digits):
        codes = codes + digits[..., place] * CODE_BASE**place
    return codes.contiguous()


def _signs(codes: Tensor) -> Tensor:
    """A row of 1s and -1s for each code, from the bits of its hash. Zeros for code 0."""
    hashed = codes
    for multiplier in _MULTIPLIERS:
        hashed = (hashed * multiplier) & _WORD
        hashed = hashed ^ (hashed >> 15)
    bits = (hashed[:, None] >> torch.arange(CODE_WIDTH, device=codes.device)) & 1
    return (2 * bits - 1) * (codes != 0)[:, None]
