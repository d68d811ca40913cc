"""Chooses a link model's decoder, and how it is measured."""

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.history.layout import pair_history_width
from graphshard.trainer.inference.base import Inference
from graphshard.trainer.links.decoder import (
    ComplexDecoder,
    Decoder,
    DirectedDecoder,
    VariationalDecoder,
    logistic_loss,
    softmax_loss,
)
from graphshard.trainer.links.evaluation import LinkEvaluator
from graphshard.trainer.links.pair_history import PairTerm
from graphshard.trainer.links.timed import TimedLinkEvaluator
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.targets.base import Target


def make_decoder(plan: RunPlan) -> Decoder:
    """A fresh decoder. It draws from torch's generator, so make it before the encoder to repeat a run."""
    decoder = _decoder_of_embeddings(plan)
    figures = pair_history_width(plan)
    if figures:
        decoder.pair_term = PairTerm(figures, len(plan.graph.edge_types))
    return decoder


def _decoder_of_embeddings(plan: RunPlan) -> Decoder:
    config = plan.config
    is_directed = config.decoder == "directed"
    has_relations = config.decoder == "distmult" or (is_directed and len(plan.edge_types) > 1)
    edge_types = len(plan.graph.edge_types) if has_relations else None
    if plan.model.is_variational:
        latent_width = -(-config.hidden // 2)
        return VariationalDecoder(latent_width, edge_types, int(plan.graph.key_starts[-1]))
    # A softmax would leave the scores of different times on different scales.
    loss = logistic_loss if plan.is_timed else softmax_loss
    if config.decoder == "complex":
        return ComplexDecoder(config.hidden, len(plan.graph.edge_types), loss, config.cubic_penalty)
    decoder_class = DirectedDecoder if is_directed else Decoder
    return decoder_class(config.hidden, edge_types, loss, config.cubic_penalty)


def make_evaluator(
    plan: RunPlan, target: Target, inference: Inference, decoder: Decoder, ranks: Ranks
) -> LinkEvaluator:
    evaluator_class = TimedLinkEvaluator if plan.is_timed else LinkEvaluator
    return evaluator_class(plan, target, inference, decoder, ranks)
