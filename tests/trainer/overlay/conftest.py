"""Small models of the shop, each trained once."""

from functools import cache

import numpy as np
import pytest

from tests.support import table, train_here
from tests.trainer.overlay.shop import TIMED, UNTIMED, Shop

SMALL = {"hidden": 8, "epochs": 1, "batch_size": 256, "device": "cpu"}
HISTORY = {"history": True, "history_windows": "18h,3d,10d"}
LEARNED = {"featureless": "learned"}
MODELS = {
    "forecast": (
        TIMED,
        {"model": "residual", "fanout": "3,2", "sampling": "latest", "label_window": "1d", **LEARNED, **HISTORY},
    ),
    "link": (TIMED, {"model": "gcn", "task": "link", "target": "likes", "fanout": "all", "window": "7d", **HISTORY}),
    "weighted": (TIMED, {"model": "sage", "fanout": "all", "weighted": True, "featureless": "degree", **HISTORY}),
    "untimed": (UNTIMED, {"model": "gcn", "fanout": "all,all", "edge_features": True}),
    "vectors": (UNTIMED, {"model": "embedding", "task": "link", "target": "rates", "fanout": "all"}),
    "untimed, weighted": (UNTIMED, {"model": "gcn", "fanout": "all,all", "weighted": True}),
}


def write_labels(path, is_timed):
    rows = np.arange(48)
    columns = [[f"c{row % 16}" for row in rows], rows % 3 // 2, np.where(rows < 32, "train", "val")]
    if is_timed:
        path.write_text(table("id,label,split,time", *columns, np.datetime64("2024-03-12") + rows // 16 * 2))
    else:
        path.write_text(table("id,label,split", *(column[24:40] for column in columns)))
    return path


@pytest.fixture(scope="session")
def shop_runs(tmp_path_factory):
    """From a name in `MODELS` to its run, the parts that it was trained on, and their graph.yaml."""
    folder = tmp_path_factory.mktemp("shop")

    @cache
    def parts_of(spec):
        # Training has customers with labels, and topics with learned vectors, that the parts of a test lack.
        shop = Shop(0, spec)
        shop.tables["customer"] = [(0, row) for _, row in shop.tables["customer"]]
        shop.tables["follows"] = [(0, row) for _, row in shop.tables["follows"]]
        options = {"val_from": "2024-03-14"} if spec is TIMED else {}
        return shop.parts(folder / f"graph-{len(spec)}", 0, **options)

    @cache
    def run_of(name):
        spec, settings = MODELS[name]
        if "task" not in settings:
            labels = write_labels(folder / f"labels-{len(spec)}.csv", spec is TIMED)
            settings = settings | {"labels": str(labels), "target": "customer"}
        train_here(parts_of(spec), folder / name, **SMALL, **settings)
        return folder / name, parts_of(spec), spec

    return run_of
