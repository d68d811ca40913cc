"""Prepares LABOR sampling. It draws by the sources' keys, and a part stores only the keys of its own nodes."""

import numpy as np

from graphshard.common.arrays import ArrayWriter, windows
from graphshard.common.files import needing_room, partial_name
from graphshard.server.client import GraphClient
from graphshard.server.kernels.labor import source_codes
from graphshard.server.tables import key_table, labor_table
from graphshard.trainer.runtime.ranks import Ranks

_EDGES_AT_ONCE = 1 << 19


def publish_labor_codes(client: GraphClient, ranks: Ranks) -> str:
    """A collective. Writes 4 bytes for each edge to its host's scratch folder, and returns the job's name."""
    placement = ranks.placement
    for part in list(client.owned.values())[placement.local_rank :: placement.trainers_per_host]:
        if (path := labor_table(placement.job).scratch_path(placement.scratch, part.index)).exists():
            continue
        with needing_room(path):
            codes = ArrayWriter(partial_name(path), np.uint32)
            for start, stop in windows(part["indptr"], _EDGES_AT_ONCE):
                indptr = part["indptr"][start : stop + 1].astype(np.int64)
                keys = client.fetch(key_table(client.manifest), part["src"][indptr[0] : indptr[-1]].astype(np.int64))
                codes.append(source_codes(indptr, keys))
            codes.finish()
            codes.path.rename(path)
    ranks.barrier()
    return placement.job
