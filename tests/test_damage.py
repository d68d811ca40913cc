"""Damage or change in stored files is noticed and named, and so is a disk without room."""

import json
import os
import shutil
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.store import manifest
from tests import graphs
from tests.support import ROOT, Gate, cli, cut, flip_bit, losses, predict_here, running, table, train_here

SETTINGS = {"hidden": 4, "fanout": [2], "epochs": 2, "lr": 0.05}
RELEASED = ROOT / "tests/fixtures/format-1/typed"


def test_a_new_manifest_field_leaves_released_parts_valid(monkeypatch):
    class Later(manifest.Manifest):
        added_later: int = 7

    monkeypatch.setattr(manifest, "Manifest", Later)
    gs.inspect(RELEASED / "parts", verify=True)
    assert manifest.read_manifest(RELEASED / "parts").added_later == 7


@pytest.fixture(scope="module")
def stored(typed, tmp_path_factory):
    """Parts with a run that has learned embeddings, and its predictions."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.copytree(typed.parts(2), folder / "parts")
    train_here(folder / "parts", folder / "run", **SETTINGS)
    return folder, predict_here(folder / "parts", folder / "run")


def assert_same_or_named(folder, expected, file, position):
    flip_bit(file, position)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert predict_here(folder / "parts", folder / "run") == expected
    except gs.InputError as error:
        assert f"{file.parent.name}/{file.name}" in str(error)
    finally:
        flip_bit(file, position)


@settings(max_examples=4)
@given(st.integers(0, 2**20))
def test_a_flipped_bit_in_any_file_gives_the_same_result_or_names_the_file(stored, seed):
    folder, expected = stored
    random = np.random.default_rng(seed)
    for file in sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size):
        assert_same_or_named(folder, expected, file, int(random.integers(2**30)))


@settings(max_examples=60)
@given(st.sampled_from(["state.pt", "shard-0-0-3.pt"]), st.integers(0, 2**20))
def test_a_flipped_bit_in_a_released_checkpoint_is_noticed_too(tmp_path, name, seed):
    if not (folder := tmp_path / "copy").exists():
        shutil.copytree(RELEASED, folder)
    expected = predict_here(folder / "parts", folder / "run")
    position = int(np.random.default_rng(seed).integers(2**30))
    assert_same_or_named(folder, expected, folder / "run/checkpoints/000001" / name, position)


@pytest.mark.parametrize("name", ["state.pt", "shard-0-0-45.pt", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(stored, tmp_path, name):
    parts, run = stored[0] / "parts", shutil.copytree(stored[0] / "run", tmp_path / "run")
    file = run / "checkpoints/000002" / name
    flip_bit(file, 4 * file.stat().st_size)
    with pytest.warns(UserWarning, match=f"000002/{name} in the run folder is .*damaged, so checkpoints/000001"):
        train_here(parts, run, **SETTINGS)
    assert losses(run) == losses(stored[0] / "run") and predict_here(parts, run) == stored[1]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000001", "000003"]


def test_predict_falls_back_only_to_the_same_best_weights(plain, tmp_path):
    train_here(plain.parts(2), tmp_path, hidden=4, epochs=50, lr=0.3, patience=2)
    expected, newest = predict_here(plain.parts(2), tmp_path), max((tmp_path / "checkpoints").iterdir())
    flip_bit(newest / "state.pt", 9000)
    with pytest.warns(UserWarning, match=f"{newest.name}/state.pt"):
        assert predict_here(plain.parts(2), tmp_path) == expected


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Parts whose features are too large to be checked every time."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "e.csv").write_text(table("src,dst", range(600), [0] * 600))
    np.save(tmp_path / "x.npy", np.ones((600, 600), np.float32))
    np.save(tmp_path / "y.npy", np.arange(600) % 2)
    files = {"edges": "e.csv", "features": "x.npy", "labels": "y.npy"}
    return cut(None, tmp_path / "parts", split="1,0,0", **{flag: str(tmp_path / name) for flag, name in files.items()})


def test_large_files_are_read_once_for_each_copy(large, tmp_path, monkeypatch):
    from graphshard.partition.store import verify

    read, checksum = [], verify.checksum
    monkeypatch.setattr(verify, "checksum", lambda path: read.append(path.name) or checksum(path))
    for parts, times in ((large, 1), (large, 1), (shutil.copytree(large, tmp_path / "copy"), 2)):
        gs.connect(parts).close()
        assert read.count("features-0.npy") == times
    assert read.count("src.npy") == 3


def test_a_job_names_a_large_file_that_was_damaged_after_its_check(large, tmp_path):
    gs.connect(large).close()
    file = large / "part-0000/features-0.npy"
    times = file.stat()
    flip_bit(file, 10**6)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert f"{file} does not match its checksum" in cli("train", large, "--out", tmp_path / "run", status=2).stderr


def test_damaged_parts_can_be_replaced(plain, tmp_path):
    parts = shutil.copytree(plain.parts(2), tmp_path / "parts")
    flip_bit(parts / "manifest.json", 0)
    assert len(manifest.read_manifest(cut(plain.folder / "graph.yaml", parts, 3, force=True)).parts) == 3


def test_a_damaged_staged_copy_is_sent_again(plain, tmp_path):
    cli("doctor", plain.parts(2), "--stage", tmp_path)
    (file,) = tmp_path.glob("*/part-0001/features-0.npy")
    flip_bit(file, 2000)
    cli("doctor", plain.parts(2), "--stage", tmp_path)
    assert file.read_bytes() == (plain.parts(2) / "part-0001/features-0.npy").read_bytes()


def test_parts_that_change_under_a_script_are_named(plain, tmp_path):
    parts = shutil.copytree(plain.parts(2), tmp_path / "parts")
    with gs.connect(parts, out=tmp_path / "run") as job:
        list(gs.NodeLoader(job, fanout=[2]))
        os.utime(parts / "part-0000/src.npy")
        job.save(step=1)
        flip_bit(parts / "part-0000/features-0.npy", 2000)
        with pytest.raises(gs.InputError, match=r"part-0000/features-0\.npy changed while the job was using it"):
            job.save(step=2)
    with gs.connect(cut(plain.folder / "graph.yaml", parts, 2, force=True)) as job:
        cut(plain.folder / "graph.yaml", parts, 2, force=True, method="random")
        with pytest.raises(gs.InputError, match=r"part-000\d/.* changed while the job was using it"):
            list(gs.NodeLoader(job, fanout=[2]))


def test_a_running_job_keeps_its_parts_and_can_be_asked_for_predictions(tmp_path):
    graph, gate = graphs.plain(tmp_path), Gate(tmp_path / "gate", limit=9)
    with running("train", parts := graph.parts(2), gate.flags) as job:
        job.until(gate.reached)
        with pytest.raises(gs.InputError, match="A running job is using"):
            cut(tmp_path / "graph.yaml", parts, 2, force=True, method="random")
        at_step_8 = shutil.copytree(gate.run, tmp_path / "copy")
        with running("predict", gate.run, "--device cpu --out", tmp_path / "p.parquet") as prediction:
            prediction.until(lambda: "as of step 8" in prediction.printed())
            gate.hold_at(21)
            job.until(gate.reached)
            assert not (gate.run / "checkpoints/000002").exists()
            assert prediction.finish()[0] == 0, prediction.printed()
        job.process.terminate()
        job.finish()
    cli("predict", at_step_8, "--device cpu --out", tmp_path / "q.parquet")
    assert pq.read_table(tmp_path / "p.parquet") == pq.read_table(tmp_path / "q.parquet")
    assert not list(gate.run.glob(".predict*"))


def limited(kibibytes):
    return {"prefix": ["bash", "-c", f'ulimit -f {kibibytes}; exec "$@"', "-"]}


def test_a_file_size_limit_gets_one_line(large, tmp_path):
    (tmp_path / "m.mtx").write_text("%%MatrixMarket matrix coordinate pattern general\n9 9 9000\n" + "1 2\n" * 9000)
    commands = [
        ("partition --edges e.csv --features x.npy --parts 1 --out new", 500),
        ("partition m.mtx --parts 1 --out new", 100),
        ("train parts --out run --model sage --hidden 256 --fanout 1,1 --epochs 1 --device cpu", 1000),
    ]
    for command, limit in commands:
        errors = cli(command, cwd=tmp_path, status=2, **limited(limit)).stderr
        (message,) = [line for line in errors.splitlines() if not line.startswith("The positive class")]
        assert "Cannot write" in message and "size limit" in message
    assert not (tmp_path / "new").exists() and not list(tmp_path.glob("run/checkpoints/*/*"))


def test_a_full_disk_under_the_logs_gets_one_line(plain, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / ".graphshard.lock").touch()
    (tmp_path / "logs/all.log").symlink_to("/dev/full")
    errors = cli("train", plain.parts(2), "--out", tmp_path, "--model sage --hidden 4 --epochs 1", status=2).stderr
    assert errors.endswith("logs/all.log: the disk is full. Free some space, or choose another disk.\n")
    assert "Traceback" not in errors


def test_a_damaged_log_is_named(stored, tmp_path):
    from graphshard.launcher.report.run_page import write_report

    run = shutil.copytree(stored[0] / "run", tmp_path / "run")
    (run / "run.json").write_text(json.dumps({}))
    flip_bit(run / "log.jsonl", 0)
    with pytest.raises(gs.InputError, match=r"log\.jsonl, line 1 is damaged"):
        write_report(run)
