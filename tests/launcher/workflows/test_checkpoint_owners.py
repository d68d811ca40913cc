"""A --checkpoints place belongs to one run, and to one job at a time. The URLs here are fsspec's own `memory://`."""

import json
import secrets
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

import graphshard as gs
from graphshard.launcher.workflows.checkpoints.lock import FOLDER, CheckpointLock
from graphshard.launcher.workflows.checkpoints.place import ID_FILE, OWNER_FILE
from graphshard.launcher.workflows.training import train
from graphshard.trainer.run.url_store import open_store
from tests.support import InThisProcess, losses, predict_here, train_here, wait_for

SMALL = {"hidden": 4, "fanout": "2", "epochs": 1, "device": "cpu"}


@pytest.fixture(params=["folder", "url"])
def place(request, tmp_path):
    return str(tmp_path / "shared") if request.param == "folder" else f"memory://{secrets.token_hex(4)}"


@pytest.fixture
def parts(plain):
    return plain.parts(2)


def test_a_second_run_leaves_the_first_ones_checkpoints_alone(parts, place, tmp_path):
    first = tmp_path / "first"
    train_here(parts, first, **SMALL, checkpoints=place)
    before = predict_here(parts, first)
    with pytest.raises(gs.InputError, match=f"checkpoints of the run in {first}.*another --checkpoints"):
        train_here(parts, tmp_path / "second", checkpoints=place, epochs=3)
    assert not (tmp_path / "second").exists()
    with pytest.raises(gs.InputError, match="checkpoints of the run in"):
        train_here(parts, shutil.copytree(first, tmp_path / "copy"), epochs=3)
    with pytest.raises(gs.InputError, match="checkpoints of the run in"):
        gs.connect(parts, out=tmp_path / "script", checkpoints=place)
    assert predict_here(parts, first) == before


def test_a_run_resumes_after_its_folder_has_moved_or_been_emptied(parts, place, tmp_path):
    train_here(parts, tmp_path / "first", **SMALL, checkpoints=place)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    train_here(parts, moved, epochs=2)
    assert len(losses(moved)) == 2
    kept = moved.rename(tmp_path / "kept")
    train_here(parts, moved, checkpoints=place, epochs=3)  # as in a new container
    assert len(losses(moved)) == 1
    with pytest.raises(gs.InputError, match="checkpoints of another run"):  # its metrics are of other weights
        gs.load(kept)


def test_checkpoints_without_an_owner_go_to_the_run_that_wrote_them(parts, tmp_path):
    run = tmp_path / "run"
    shared = tmp_path / "shared"
    train_here(parts, run, **SMALL, checkpoints=shared)
    (run / ID_FILE).unlink()  # as the first releases left them
    (shared / OWNER_FILE).unlink()
    assert predict_here(parts, run)
    with pytest.raises(gs.InputError, match="checkpoints of another run"):
        train_here(parts, tmp_path / "second", checkpoints=shared)
    train_here(parts, run, epochs=2)
    assert json.loads((shared / OWNER_FILE).read_text())["run_id"] == (run / ID_FILE).read_text().strip()
    with pytest.raises(gs.InputError, match="another --out"):
        train_here(parts, shared, epochs=3)

    rescued = tmp_path / "rescued"  # the remedy for a lost folder
    shutil.copytree(shared / "checkpoints", rescued / "checkpoints")
    train_here(parts, rescued, epochs=3)
    assert len(losses(rescued)) == 1


def test_a_job_is_refused_while_another_has_yet_to_write_its_first_checkpoint(parts, place, tmp_path):
    settings = SMALL | {"checkpoints": place, "timeout": 8}

    def runner(graph, cluster, program):
        with pytest.raises(gs.InputError, match=f"Another job, {tmp_path / 'first'} on .*, is writing checkpoints"):
            train_here(parts, tmp_path / "second", **settings)
        InThisProcess()(graph, cluster, program)

    train(parts, tmp_path / "first", None, settings, runner)
    assert predict_here(parts, tmp_path / "first") and not open_store(place).sizes(FOLDER)


def test_a_job_that_was_taken_for_dead_stops(parts, tmp_path):
    shared = tmp_path / "shared"

    def runner(graph, cluster, program):
        def has_noticed():
            shutil.rmtree(shared / FOLDER, ignore_errors=True)
            try:
                program.before_attempt()
            except gs.ClusterError:
                return True

        wait_for(has_noticed, 30)
        program.on_message(None)

    with pytest.raises(gs.ClusterError, match="lost its lock"):
        train(parts, tmp_path / "run", None, SMALL | {"checkpoints": shared, "timeout": 1}, runner)


def test_a_killed_jobs_lock_expires_and_its_own_successor_need_not_wait(tmp_path):
    code = (
        "import os, sys\n"
        "from graphshard.launcher.workflows.checkpoints.lock import CheckpointLock\n"
        "CheckpointLock(sys.argv[1], 'quick', 1).__enter__()\n"
        "CheckpointLock(sys.argv[2], 'slow', 86_400).__enter__()\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "a", tmp_path / "b"], timeout=120).returncode == -9
    for name, holder in (("a", "another"), ("b", "slow")):
        (left,) = (tmp_path / name / FOLDER).glob("*.json")
        with CheckpointLock(str(tmp_path / name), holder, 60):
            assert not left.exists()


def test_of_jobs_that_start_together_at_most_one_gets_the_lock(tmp_path):
    together = Barrier(4)

    def contend(number):
        with ExitStack() as stack:
            together.wait(60)
            try:
                stack.enter_context(CheckpointLock(str(tmp_path), f"job {number}", 8))
                holds = True
            except gs.InputError:
                holds = False
            together.wait(60)
            return holds

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) <= 1
    assert not list((tmp_path / FOLDER).iterdir())


def test_a_script_locks_its_folder_from_its_first_save(parts, tmp_path):
    run = tmp_path / "run"
    with gs.connect(parts, out=run, device="cpu") as job, gs.connect(parts, out=run, device="cpu") as same_process:
        job.save(step=1)
        same_process.save(step=2)
        code = (
            "import pathlib, sys\n"
            "from graphshard.launcher.job.run_lock import locked_run\n"
            "locked_run(pathlib.Path(sys.argv[1])).__enter__()"
        )
        other = subprocess.run([sys.executable, "-c", code, run], capture_output=True, text=True, timeout=120)
        assert "Another job is running" in other.stderr
    with gs.connect(parts, out=run, device="cpu") as job:
        assert job.restore() == {"step": 2}
        job.save(step=3)
