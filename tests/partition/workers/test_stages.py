"""Finished stages are used again only when that is right."""

import json

import numpy as np
import pytest

from graphshard.common.arrays import map_array, save_array
from graphshard.partition.workers import stages as stages_module
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.stages import Stages
from tests.workers import on_workers

LARGE = np.arange(60_000).reshape(-1, 3)


def run(folder, group=None, options="a", inputs="b"):
    """Returns whether the stage was made, and not resumed."""
    group = group or Group()
    scratch = folder / f"scratch-{group.rank}"
    scratch.mkdir(exist_ok=True)
    remarks = ["earlier"]
    made = []

    def make(stage):
        made.append(True)
        remarks.append("a remark")
        save_array(stage / "own.npy", LARGE)
        save_array(scratch / "passing.npy", LARGE + 1)
        views = [map_array(stage / "own.npy")[900:5:-2, 1], map_array(scratch / "passing.npy")]
        return [*views, np.broadcast_to(np.int8(7), 10**12), np.empty((0, 2)), np.float32(0.5), LARGE.T]

    stages = Stages(folder / f"stages-{group.rank}", scratch, group, remarks, options)
    stages.depend_on(inputs)
    view, passing, constant, empty, number, transposed = stages.run("nodes/0", make)
    stages.close()
    (scratch / "passing.npy").unlink(missing_ok=True)
    np.testing.assert_array_equal(view, LARGE[900:5:-2, 1], strict=True)
    np.testing.assert_array_equal(passing, LARGE + 1, strict=True)
    np.testing.assert_array_equal(transposed, LARGE.T, strict=True)
    assert (constant.shape, constant[-1], empty.shape, number) == ((10**12,), 7, (0, 2), 0.5)
    assert remarks == ["earlier", "a remark"]
    return bool(made)


@pytest.mark.parametrize("change", [{"options": "other"}, {"inputs": "other"}, {"inputs": None}])
def test_a_change_starts_afresh(tmp_path, change):
    assert [run(tmp_path), run(tmp_path), run(tmp_path, **change), run(tmp_path)] == [True, False, True, True]


def test_a_stage_counts_only_if_every_worker_has_it_whole(tmp_path):
    def on(size):
        return on_workers(size, lambda group: run(tmp_path, group))

    assert [on(3), on(3)] == [[True] * 3, [False] * 3]
    (file,) = tmp_path.glob("stages-2/*/own.npy")
    file.write_bytes(file.read_bytes()[:-8])
    assert [on(3), on(2)] == [[True] * 3, [True] * 2]


@pytest.mark.parametrize("is_flushed", [False, True])
def test_only_a_flushed_stage_outlasts_a_restart_of_the_machine(tmp_path, is_flushed):
    run(tmp_path)
    (record,) = tmp_path.glob("stages-0/*/stage.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "machine": "before the restart"}))
    if is_flushed:
        stages_module._flush(record.parent)
    assert run(tmp_path) != is_flushed
