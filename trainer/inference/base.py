"""`Inference`: the one way to a model's outputs outside training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.inference.chunks import Surroundings
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.base import Target

Embed = Callable[[np.ndarray], Tensor]  # from stored node IDs to their rows, on the device


class Inference(ABC):
    """Computes outputs by layer or by batch. An output never depends on which other seeds were asked for.

    Use it in eval mode, with gradients off. Every method is a collective, and every rank must consume all that it
    yields. The methods share these arguments:

    - `width`: how many of the model's outputs are wanted.
    - `with_hidden`: put each node's embedding after them. It needs `shows_hidden`.
    - `reuse`: every call that sets it asks for the same seeds, as validation does, so preparations are kept.
    """

    shows_hidden: bool

    def __init__(
        self,
        target: Target,
        assembler: Assembler,
        scratch: Scratch,
        encoder: Encoder,
        embeddings: EmbeddingTable,
        output_types: Sequence[int],
    ) -> None:
        """`output_types` are the stored node types that the model gives outputs for."""
        self._encoder = encoder
        self._embeddings = embeddings
        self._output_types = output_types
        self._target = target
        self._assembler = assembler
        self._scratch = scratch
        self._client = scratch.client
        self._ranks = scratch.ranks
        self._dtype = torch.empty(0, dtype=assembler.needs.dtype).numpy().dtype

    @abstractmethod
    def outputs(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of this rank's seeds in order, each with a tensor of (seeds, nodes of a seed, values)."""

    @abstractmethod
    def outputs_by_owner(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield some nodes at a time, with a row for each. Each comes once, on the rank where that is cheapest.

        The seeds must be single nodes, and no two ranks may give the same.
        """

    @abstractmethod
    def keep_inputs(self) -> None:
        """Prepare once for many calls. The weights and learned embeddings must not change any more."""

    def surroundings(self) -> Surroundings:
        """What a user's model must be told about the graph outside a sample, to give these outputs on it."""
        return Surroundings()

    @contextmanager
    def published(
        self, nodes: np.ndarray, width: int, with_hidden: bool = False, reuse: bool = False, time: int | None = None
    ) -> Iterator[Embed]:
        """Compute every rank's `nodes`, and yield a function with which any rank fetches the rows of any of them.

        `time` is the moment to describe, in ticks. By default it is the target's.
        """
        own = self._scratch.share_of([nodes])
        written = self._scratch.new_table("output", self._dtype, len(own))
        for some, rows in self.outputs_by_owner(self._target.seeds_at(own, time), width, with_hidden, reuse):
            written.write(some, rows.contiguous().cpu().numpy())
        table = written.publish()
        device = self._assembler.mover.device
        yield lambda wanted: torch.from_numpy(self._client.fetch(table, wanted)).to(device)
        self._ranks.barrier()
        written.remove()


def wanted_columns(outputs: Tensor, hidden: Tensor | None, width: int, with_hidden: bool) -> Tensor:
    """The first `width` outputs, and after them the embeddings if they are asked for."""
    if not with_hidden:
        return outputs[:, :width]
    assert hidden is not None
    return torch.cat([outputs[:, :width], hidden], 1)
