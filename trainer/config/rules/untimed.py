"""The defaults for nodes and small graphs whose labels have no times."""

from graphshard.trainer.config.rules.facts import Facts
from graphshard.trainer.config.rules.proposal import Proposal
from graphshard.trainer.config.settings import TrainConfig


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    return Proposal()
