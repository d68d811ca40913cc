"""`Encoder`: the part of a model that turns a batch's inputs into a row for each output node, or each small graph."""

from torch import Tensor, nn

from graphshard.server.client import GraphClient
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch

Inputs = dict[str, Tensor]  # by node type


class Encoder(nn.Module):
    """A built-in `Stack`, or an `OwnModel`.

    Attributes:
        needs: What the loader must fetch for it.
        is_built_in: Whether a node's output is known to depend on nothing but its neighbourhood.
    """

    needs = Needs()
    is_built_in = False

    def fit(self, client: GraphClient) -> None:
        """Settle whatever depends on the training nodes' features, before the first step."""

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def with_hidden(self, batch: Batch, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the rows that `predict --embeddings` writes if the model shows them."""
        return self(batch, inputs), None

    def own_module(self) -> nn.Module:
        """The module to save in model.pt: the user's own, or else this one."""
        return self
