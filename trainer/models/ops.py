"""The primitives that the built-in layers are made of: kernels of `fused` on a CPU, and plain torch elsewhere."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.models.fused.columns import scaled_columns
from graphshard.trainer.models.fused.dropout import Drop, ReluDrop, draw_mask
from graphshard.trainer.models.fused.linear import ChunkedLinear, Recipe
from graphshard.trainer.models.fused.norm import NormReluDrop
from graphshard.trainer.models.fused.products import prefers_onednn
from graphshard.trainer.models.fused.segments import MeanAndMax, SegmentSum
from graphshard.trainer.models.fused.values import DTYPES, wide_array

LEAST_FUSED_ROWS = 2048  # fewer stay in the CPU's cache anyway, and are not worth compiling a kernel for


class Term(NamedTuple):
    """One term of a linear map: `(rows / divisor[:, None]) @ weight.T`."""

    rows: Tensor
    weight: Tensor
    divisor: Tensor | None = None  # it gets no gradient


def _has_kernels(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype in DTYPES


def _is_worth_fusing(rows: Tensor) -> bool:
    return _has_kernels(rows) and len(rows) >= LEAST_FUSED_ROWS


def segment_sum(rows: Tensor, index: Tensor, indptr: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each segment of `indptr`, the weighted sum of `rows[index]`, without ever building those rows."""
    learns_weights = weights is not None and weights.requires_grad
    if _is_worth_fusing(rows) and not learns_weights:
        return SegmentSum.apply(rows.contiguous(), index, indptr, weights)
    if learns_weights and rows.dtype == torch.bfloat16:
        rows = rows.float()  # before torch 2.13, CUDA has no bf16 kernel for the weights' gradient
    if weights is not None:
        weights = weights.to(rows.dtype)
    return F.embedding_bag(index, rows.contiguous(), indptr[:-1], mode="sum", per_sample_weights=weights)


def mean_and_max(rows: Tensor, index: Tensor, indptr: Tensor) -> Tensor:
    """For each segment of `indptr`, the mean of `rows[index]` and then their maximum. Zeros for an empty segment."""
    rows = rows.contiguous()
    if _has_kernels(rows):
        return MeanAndMax.apply(rows, index, indptr)
    if rows.dtype == torch.bfloat16:
        rows = rows.float()
    return torch.cat([F.embedding_bag(index, rows, indptr[:-1], mode=mode) for mode in ("mean", "max")], 1)


def scale_columns(rows: Tensor, scale: Tensor, shift: Tensor, times: Tensor | None = None) -> Tensor:
    """`rows * scale + shift`, with a fixed scale and shift for each column. A row takes the shift `times` times."""
    if _is_worth_fusing(rows) and not rows.requires_grad:
        return scaled_columns(rows, scale, shift, rows.new_ones(len(rows)) if times is None else times)
    if times is not None:
        shift = times[:, None].to(shift.dtype) * shift
    return torch.addcmul(shift, rows, scale)


def linear(terms: Sequence[Term], bias: Tensor | None, rate: float | None = None) -> Tensor:
    """The sum of `terms` and `bias`. With a `rate`, its `relu_dropout`. Under autocast, it is of autocast's type."""
    first, *others = terms
    has_gain = bool(others) or rate is not None or torch.is_autocast_enabled("cpu") or prefers_onednn()
    if has_gain and _is_worth_fusing(first.rows) and first.weight.numel():
        return _fused_linear(terms, bias, rate)
    out = F.linear(_divided(first), first.weight, bias)
    for term in others:
        # Adding in place saves two passes over the rows.
        out = out.addmm_(_divided(term).to(out.dtype), term.weight.T.to(out.dtype))
    return out if rate is None else relu_dropout(out, rate)


def _divided(term: Term) -> Tensor:
    if term.divisor is None:
        return term.rows
    return term.rows / term.divisor[:, None].to(term.rows.dtype)


def _fused_linear(terms: Sequence[Term], bias: Tensor | None, rate: float | None) -> Tensor:
    weight = torch.cat([term.weight for term in terms], 1)
    dtype = weight.dtype
    if torch.is_autocast_enabled("cpu") and dtype == torch.float32:
        dtype = torch.get_autocast_dtype("cpu")
    if bias is None:
        bias = weight.new_zeros(len(weight))
    ones = weight.new_ones(len(terms[0].rows))
    row_scales = [wide_array(ones if term.divisor is None else ones / term.divisor, dtype) for term in terms]
    has_relu = rate is not None
    recipe = Recipe(row_scales, dtype, draw_mask(rate or 0, dtype, has_relu), has_relu)
    return ChunkedLinear.apply(recipe, weight, bias, *(term.rows for term in terms))


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two stacks of matrices.

    On CUDA, torch 2.13 sends a product of inner size 1 to Triton, which needs a C compiler. Each of the three sizes is
    the inner one, in the product or in one of its gradients.
    """
    if left.is_cuda and 1 in (*left.shape[1:], right.shape[2]):
        return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)
    return left @ right


class WithLeadingRows(torch.autograd.Function):
    """Returns `h` and `h[:count]`. Unlike a plain slice, it needs no second gradient the size of `h`.

    It adds into the gradient of the first output, so no other tensor may share that gradient.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return h[:], h[:count]

    @staticmethod
    def backward(ctx: Any, whole: Tensor, leading: Tensor) -> tuple[Tensor, None]:
        whole[: len(leading)] += leading
        return whole, None


def dropout(h: Tensor, rate: float) -> Tensor:
    """`F.dropout(h, rate)`, but many times as fast on a CPU."""
    if not (_has_kernels(h) and 0 < rate < 1 and h.dim() and h.numel()):
        return F.dropout(h, rate)
    return Drop.apply(h, draw_mask(rate, h.dtype, with_relu=False))


def relu_dropout(h: Tensor, rate: float) -> Tensor:
    """`F.dropout(h.relu(), rate)`. It may overwrite `h`, and the gradient of its result."""
    if not rate:
        return h.relu_()
    if not _has_kernels(h):
        return F.dropout(h.relu_(), rate)
    return ReluDrop.apply(h, draw_mask(rate, h.dtype, with_relu=True))


def norm_relu_dropout(h: Tensor, norm: nn.LayerNorm, rate: float) -> Tensor:
    """`relu_dropout(norm(h), rate)`."""
    if not _is_worth_fusing(h):
        return relu_dropout(norm(h), rate)
    mask = draw_mask(rate, h.dtype, with_relu=True)
    return NormReluDrop.apply(h.contiguous(), norm.weight, norm.bias, norm.eps, mask)
