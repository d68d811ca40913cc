"""What any built-in model is with `--fanout none`."""

from torch import nn

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.models.built_in.residual import InputEncoder, output_head
from graphshard.trainer.models.stack import Stack


class NoHops(Stack):
    """An MLP over each node's own inputs. In a link model, a learned embedding is itself the node's output."""

    scales_inputs = True

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__(plan, widths, outputs)
        config = plan.config
        takes_embeddings = config.task == "link" and config.featureless == "learned"
        for kind, width in zip(plan.graph.vertex_types, self.widths.values(), strict=True):
            if takes_embeddings and not kind.features and width == config.hidden == outputs:
                self.entries.append(nn.Identity())
            else:
                self.entries.append(nn.Sequential(InputEncoder(width, config), output_head(outputs, config)))
