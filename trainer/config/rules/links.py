"""The defaults for link prediction."""

from graphshard.trainer.config.rules.facts import Facts
from graphshard.trainer.config.rules.proposal import Proposal
from graphshard.trainer.config.settings import TrainConfig


def propose(facts: Facts, given: TrainConfig) -> Proposal:
    return Proposal()
