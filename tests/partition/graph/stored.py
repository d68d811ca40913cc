"""Cuts small edge tables, and reads back what the parts store."""

import numpy as np

from graphshard.partition.store.manifest import SPLIT_SHIFT, read_manifest
from graphshard.partition.store.part import Part
from tests.support import cut_files, table


def stored(folder):
    """By the user's IDs: each node's time and split, and its in-edges in stored order."""
    manifest = read_manifest(folder)
    parts = [Part(folder, manifest, index) for index in range(len(manifest.parts))]
    names = [own for part in parts for t in range(len(manifest.node_types)) for own in part.user_ids(t).to_pylist()]
    nodes = {}
    for part in parts:
        for row in range(part.stop - part.start):
            edges = []
            for at in range(*part["indptr"][row : row + 2]):
                kind, flags = manifest.edge_types[part["edge_type"][at]], int(part["edge_flags"][at])
                edge = {"type": kind.name, "src": names[part["src"][at]], "key": int(part["edge_key"][at])}
                edge |= {"split": flags >> SPLIT_SHIFT, "in_training": bool(flags & 1)}
                edge |= {name: int(part[name][at]) for name in ("edge_time", "edge_own_time") if part.has(name)}
                for name in ("edge_labels", "edge_features"):
                    if part.has(f"{name}-{kind.edge_set}"):
                        edge[name] = part[f"{name}-{kind.edge_set}"][part["edge_row"][at]].tolist()
                edges.append(edge)
            time = int(part["node_time"][row]) if manifest.clock else None
            nodes[names[part.start + row]] = {"time": time, "split": int(part["split"][row]), "edges": edges}
    return nodes


def forward_edges(folder):
    edges = (edge for node in stored(folder).values() for edge in node["edges"] if not edge["type"].startswith("rev_"))
    return sorted(edges, key=lambda edge: edge["key"])


def edge_table(tmp_path, settings="", remarks=None, options=None, **columns):
    rows = np.arange(len(next(iter(columns.values()))))
    files = {"e.csv": table(",".join(["src,dst", *columns]), rows, rows + 1, *columns.values())}
    files["graph.yaml"] = f"edges: {{e: {{file: e.csv, {settings}}}}}"
    return cut_files(tmp_path, files, 2, remarks=remarks, **(options or {}))
