"""The two matrix products of a linear map, through the faster of torch's two CPU libraries.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. It sends convolutions to oneDNN,
which is twice as fast there, and a product is a convolution with a kernel of one pixel.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from graphshard.trainer.runtime.device import cpu_features

IMAGES = 16  # in one thread, torch takes oneDNN only for a batch of this many. Rows must come in multiples of it


@cache
def prefers_onednn() -> bool:
    """It depends on the processor's kind and on no timing, so that a resumed run rounds as it did."""
    return torch.backends.mkldnn.is_available() and {"AuthenticAMD", "avx512f"} <= cpu_features()


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, contiguous."""
    if not _is_convolved(rows):
        return rows @ weight.T
    images = F.conv2d(_as_images(rows), weight[:, :, None, None])
    return images.permute(0, 2, 3, 1).contiguous().view(len(rows), -1)


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    if not _is_convolved(left):
        return left.T @ right
    shape = (left.shape[1], right.shape[1])
    return conv2d_weight(_as_images(right), (*shape, 1, 1), _as_images(left)).reshape(shape)


def _is_convolved(rows: Tensor) -> bool:
    return rows.dtype == torch.float32 and prefers_onednn()


def _as_images(rows: Tensor) -> Tensor:
    """A view in which each row is a pixel, and each column a channel."""
    return rows.view(IMAGES, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
