"""`PairTerm`: what a pair's own past adds to its score."""

from torch import Tensor, nn

_WIDTH = 32


class PairTerm(nn.Module):
    """Maps a pair's scaled figures to a number.

    That is exactly 0 for a pair without a past, so ranking many candidates needs it only for the few that have one.
    """

    def __init__(self, figures: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(figures, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))

    def forward(self, figures: Tensor) -> Tensor:
        return self.mlp(figures).squeeze(-1) * (figures != 0).any(-1)
