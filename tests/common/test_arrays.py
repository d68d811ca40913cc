"""Reading .npy headers from several threads."""

import gc
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphshard.common.arrays import NpzArray, map_array


def test_headers_are_read_right_while_collections_switch_threads(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    np.savez(tmp_path / "a.npz", a=np.zeros((3, 2)))

    def shapes(_):
        with zipfile.ZipFile(tmp_path / "a.npz") as archive:
            return map_array(tmp_path / "a.npy").shape, NpzArray(archive, "a").shape

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: os.stat("."))  # releases the GIL, as a finaliser may
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(shapes, range(200))) == {((3, 2), (3, 2))}
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert gc.isenabled()
