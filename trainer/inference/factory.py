"""Chooses between inference by layer and by batch."""

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.inference.base import Inference
from graphshard.trainer.inference.by_batch import ByBatch
from graphshard.trainer.inference.by_layer import ByLayer
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.targets.base import Target


def make_inference(
    target: Target, assembler: Assembler, scratch: Scratch, encoder: Encoder, embeddings: EmbeddingTable, plan: RunPlan
) -> Inference:
    """By layer wherever seeds can share a node's outputs, which timed seeds and small graphs cannot."""
    output_types = list(range(len(scratch.client.manifest.vertex_types))) if plan.seeds_are_edges else target.types
    # By layer, a node's input is either its features or its learned vector.
    if target.timed or plan.config.task == "graph" or plan.model.embeds_every_node:
        return ByBatch(target, assembler, scratch, encoder, embeddings, output_types, plan.config.batch_size)
    return ByLayer(target, assembler, scratch, encoder, embeddings, output_types)
