"""Plants one fault at a time in a copy of the source, and checks that the tests notice. Run by `make test-faults`."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import DATA, ROOT

SOURCE = ("partition", "server", "trainer", "launcher", "graphshard")
# For each function: a piece of its text, what replaces that, and a -k expression for the tests that must notice.
FAULTS = {
    "IdIndex.rows_of": (
        "np.where(inside == values, self._row_at[inside - self._low], -1)",
        "self._row_at[inside - self._low]",
        "test_bad_input or test_formats",
    ),
    "adjacency._settle": ("strictest[first[i]] >= _VAL", "strictest[first[i]] > _VAL", "test_round_trip"),
    "PartWriter._deal_rows": (
        "writer.append(values.take(rows, axis=0))",
        "writer.append(values.take(rows[::-1], axis=0))",
        "test_round_trip",
    ),
    "writer._degrees": ("degrees[neighbour[entry], view, 1] += 1", "degrees[node, view, 1] += 1", "test_round_trip"),
    "draw_edge_split": (
        "low, high = min(pairs[i, 0], pairs[i, 1]), max(pairs[i, 0], pairs[i, 1])\n        draw",
        "low, high = pairs[i, 0], pairs[i, 1]\n        draw",
        "test_round_trip or test_links",
    ),
    "sampling._sample": ("out[size + j] = top if taken else pick", "out[size + j] = pick", "test_sampling"),
    "relabel._by_hashing": ("out[i] = table[slot] - 1", "out[i] = count - 1", "test_sampling"),
    "cache_sets.claim": ("LOADING if is_loading[index, way] else HIT", "HIT", "test_cache"),
    "remote_sums._choose": (" and src[end] != node", " and src[end] != -1", "test_fewer_rows or TestNodes"),
    "source_codes": ("if taken[slot] == code:", "if taken[slot] == -2:", "test_labor"),
    "load_resident": ("some := ids[start", "some := ids[::-1][start", "test_loaders"),
    "share_out": (
        "cursors[pool], cursors[pool] + count))",
        "cursors[pool], cursors[pool] + max(count - 1, 1)))",
        "test_loaders",
    ),
    "NeighbourSampler.sample": (
        "*request.key, depth)",
        "*request.key)",
        "test_loaders or test_models",
    ),
    "Batch.mean": ("per_seed[: self._size].sum()", "per_seed.sum()", "test_shares_of_no_graph"),
    "Excluded.remove_from": ("self.codes[:-1], codes)] != codes", "self.codes[:-1], codes)] != -codes", "test_links"),
    "negatives._random_bits": ("mix(mix(state, keys[i]), j)", "mix(mix(0, keys[i]), j)", "test_links"),
    **{
        f"time: {test}": (
            "high = first_from(edge_time, timed_from, high, before[i])",
            "high = first_from(edge_time, timed_from, high, before[i] + 1000)",
            test,
        )
        for test in ("test_no_batch_holds", "test_changing_later_rows", "test_a_label_can_be_read")
    },
    "time: ties": ("timed_from, high, before[i])", "timed_from, high, before[i] + 1)", "test_no_batch_holds"),
    "time: negatives": ("nodes[late]) >= times[edge[late]]", "nodes[late]) > 2**62", "test_no_batch_holds"),
    "time: degrees": ("gap, high, before[i])", "gap, high, before[i] + 1)", "test_degrees"),
    "Decoder._scores": (
        "torch.where(has_new_src, with_dst, with_src)",
        "torch.where(has_new_src, with_src, with_dst)",
        "test_links",
    ),
    "Ranker candidates": (
        "[node_type] = client.fetch(id_table(manifest), keys)",
        "[node_type] = client.fetch(id_table(manifest), keys if size == count else keys * 0)",
        "test_links",
    ),
    "ranking._rank": ("(scores >= true - margin).sum(1)", "(scores > true + margin).sum(1)", "test_links"),
    "Ranker.measure": ("truth = np.tile([1, 0], len(scores))", "truth = np.repeat([1, 0], len(scores))", "test_links"),
    "Embeddings.step": ("gradient /= ranks.size", "gradient /= 1", "TestTypedGraphsWithEmbeddings"),
    "Embeddings._use_best": (
        'self.tables.pop("best", self.tables["weight"])',
        'self.tables["weight"]',
        "test_training",
    ),
    "Assembler.rows": (
        "rows /= torch.linalg.vector_norm(rows, 1,",
        "rows /= torch.linalg.vector_norm(rows, 2,",
        "test_training or test_models",
    ),
    "Inference.plan": (
        "replace(self._queries[depth - 1], details=False)",
        "replace(self._queries[0], details=False)",
        "test_seen_graph or test_models",
    ),
    "Gcn.update": ("own, norm[:, 1:]) * norm[:, :1]", "own, norm[:, :1]) * norm[:, 1:]", "test_models"),
    "Objective.measure": ("out[:, -1:] - out[:, :1]", "out[:, -1:]", "test_training"),
    "merit": ("sign = -1 if name in LOWER_IS_BETTER else 1", "sign = 1", "test_training"),
    "checkpoint.restore": (
        "            load_state(name, item, held[name])",
        '            name == "optimizer" or load_state(name, item, held[name])',
        "test_training or test_loaders",
    ),
    "GraphClient.user_ids": (".take(np.argsort(np.concatenate(places)))", "", "test_links or test_training"),
    "best_rows": ('("score", "descending")', '("score", "ascending")', "test_links"),
}


def is_noticed(name):
    old, new, tests = FAULTS[name]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT, Path(folder, "copy"), symlinks=True, ignore=shutil.ignore_patterns(".*"))
        (path,) = {p.resolve() for top in SOURCE for p in (copy / top).rglob("*.py") if old in p.read_text()}
        path.write_text(path.read_text().replace(old, new))
        environment = {**os.environ, "PYTHONPATH": str(copy), "GRAPHSHARD_TEST_DATA": str(DATA)}
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-x",
            "-q",
            "--timeout=200",
            f"--basetemp={folder}/tests",
            "-k",
            tests,
        ]
        status = subprocess.run(command, cwd=copy, env=environment, capture_output=True, timeout=1800).returncode
    print(f"{'noticed' if status == 1 else 'MISSED'}: {name}", flush=True)
    return status == 1


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(is_noticed, sys.argv[1:] or FAULTS))))
