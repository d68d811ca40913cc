"""`--checkpoints`, on a local S3 server and in a shared folder."""

import json
import secrets
import shutil
import socket
import sys

import fsspec
import pytest

import graphshard as gs
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.workflows.settings import settings_from
from graphshard.trainer.run.url_store import UrlStore
from tests.support import (
    SCRIPTS,
    assert_same_weights,
    cli,
    free_port,
    losses,
    processes,
    running,
    train_here,
    wait_for,
    words,
)

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def s3():
    """A bucket's URL. The variables point every S3 client here, and at nothing else."""
    port, bucket = free_port(), f"runs-{secrets.token_hex(4)}"
    server = running(f"-H 127.0.0.1 -p {port}", program=[sys.executable, "-m", "moto.server"])
    with server as moto, pytest.MonkeyPatch.context() as patch:
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            patch.setenv(f"AWS_{name}", "test")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")

        def listens():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        moto.until(listens)
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir(bucket)
        yield f"s3://{bucket}"


def test_a_kill_in_mid_upload_changes_no_bit_and_no_shard_crosses_the_channel(s3, typed, tmp_path):
    flags = words("--model", [f"{SCRIPTS / 'held_upload.py'}:Model"], "--hidden 8 --fanout 3 --batch-size 6 --epochs 2")
    flags += words("--checkpoint-every 2 --device cpu --local-hosts 2")
    cli("train", typed.parts(2), "--out", tmp_path / "unbroken", flags)

    run, store = tmp_path / "run", UrlStore(f"{s3}/one")
    (tmp_path / "hold").touch()
    with running(
        "train", typed.parts(2), "--out", run, flags, f"--checkpoints {s3}/one --env", [f"GATE={tmp_path}"]
    ) as job:
        job.until((tmp_path / "holding").exists)
        (own,) = wait_for(lambda: store.sizes("checkpoints/000003"))  # rank 0's shard
        (tmp_path / "hold").unlink()
        processes(run, "trainer")[1].kill()
        status, printed = job.finish()
    assert status == 0 and own.startswith("shard-0-0-") and "Resuming from the checkpoint at step 4" in printed, printed
    assert losses(run) == losses(tmp_path / "unbroken")
    assert_same_weights(run, tmp_path / "unbroken")
    assert set((tmp_path / "channel").read_text().split()) == {
        *("log.jsonl", "epochs.jsonl", "metrics.json", "breakdown.json", "model.pt")
    }
    assert not (run / "checkpoints").exists() and len(store.sizes("checkpoints")) == 2

    assert gs.load(run).predict([3, 4]) == gs.load(tmp_path / "unbroken").predict([3, 4])
    assert "Wrote 90 rows" in cli("predict", run, "--out", tmp_path / "p.csv", "--device cpu").stdout
    with pytest.raises(gs.InputError, match=f"{s3}/one holds a run with --hidden 8, not 9.*another --checkpoints"):
        gs.train(typed.parts(2), out=tmp_path / "other", checkpoints=f"{s3}/one", hidden=9)


def test_a_missing_bucket_is_named_before_training(s3, plain):
    with pytest.raises(gs.InputError, match=f"Cannot write {s3}-not/run/.*Check --checkpoints"):
        gs.connect(plain.parts(2), checkpoints=f"{s3}-not/run")


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_url_holds_named_files(s3, scheme):
    store = UrlStore(f"{s3}/files" if scheme == "s3" else f"memory://{secrets.token_hex(4)}")
    for name, content in {"a/1/x": b"old", "a/1/y": b"", "a/10/z": b"z"}.items():
        store.write(name, content)
    store.write("a/1/x", b"newer")
    assert (store.sizes("a/1"), store.read("a/1/x"), store.sizes("b")) == ({"x": 5, "y": 0}, b"newer", {})
    for _ in range(2):
        store.remove("a/1")
    assert list(store.sizes("a")) == ["10"] and not store.unzips("a/10/z")


def test_checkpoints_move_to_a_folder_only_by_being_copied(typed, tmp_path):
    run, shared = tmp_path / "run", tmp_path / "shared"
    train_here(typed.parts(2), run, hidden=8, epochs=1)
    with pytest.raises(gs.InputError, match=r"has none\. Copy the checkpoints folder there"):
        gs.train(typed.parts(2), out=run, checkpoints=shared)
    (run / ".graphshard.lock").touch()
    shutil.move(run / "checkpoints", shared / "checkpoints")
    done = cli("train", typed.parts(2), "--out", run, "--epochs 2 --local-hosts 2 --device cpu --checkpoints", shared)
    assert "Resuming" in done.stdout and [path.name for path in shared.iterdir()] == ["checkpoints"]
    assert json.loads((shared / "checkpoints/000002/manifest.json").read_text())["step"] == 2
    assert len(gs.load(run).predict([3])) == 1


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://key:secret@bucket/run", "in the environment"),
        ("s3://bucket/run*", "without any of"),
        ("s3://", "a URL like"),
    ],
)
def test_bad_places(place, message):
    with pytest.raises(gs.InputError, match=f"--checkpoints: .*{message}") as caught:
        settings_from(JobConfig, {"checkpoints": place})
    assert "secret" not in str(caught.value)


def test_an_unknown_scheme(plain, tmp_path):
    with pytest.raises(gs.InputError, match="--checkpoints: cannot open s4://bucket"):
        gs.train(plain.parts(2), out=tmp_path, checkpoints="s4://bucket")


def test_a_run_is_not_overwritten_from_another_runs_place_or_an_empty_one(plain, tmp_path):
    def train(out, **settings):
        return gs.train(plain.parts(2), out=tmp_path / out, epochs=1, device="cpu", **settings)

    train("mine", hidden=4, checkpoints=str(tmp_path / "own"))
    train("other", hidden=8, checkpoints=str(tmp_path / "others"))
    weights = (tmp_path / "mine/model.pt").read_bytes()
    with pytest.raises(gs.InputError, match="holds other checkpoints than those of"):
        train("mine", checkpoints=str(tmp_path / "others"))
    (tmp_path / "own").rename(tmp_path / "moved")
    with pytest.raises(gs.InputError, match="holds other checkpoints than those of"):
        train("mine", checkpoints=str(tmp_path / "others"))
    with pytest.raises(gs.InputError, match="which has none now"):
        train("mine")
    assert (tmp_path / "mine/model.pt").read_bytes() == weights
    assert train("mine", checkpoints=str(tmp_path / "moved")).metrics["epoch"] == 1
