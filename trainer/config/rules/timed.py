"""The defaults for labelled seeds that have times, and for labelled edges."""

from graphshard.trainer.config.rules.facts import Facts
from graphshard.trainer.config.rules.proposal import Proposal
from graphshard.trainer.config.settings import TrainConfig


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    return Proposal()
