"""`--checkpoints`, on a local S3 server and in a shared folder."""

import json
import os
import secrets
import shutil
import socket
import sys
from urllib.parse import urlsplit

import fsspec
import pytest

import graphshard as gs
from graphshard.errors import Crash
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.workflows.settings import settings_from
from graphshard.trainer.run.url_store import UrlStore
from tests.failing_proxy import DENIED, HANG_UP, NOT_DELETED, UNAVAILABLE, failing_proxy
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
        *("log.jsonl", "epochs.jsonl", "metrics.json", "breakdown.json", "importance.json", "model.pt")
    }
    assert not (run / "checkpoints").exists() and len(store.sizes("checkpoints")) == 2

    assert gs.load(run).predict([3, 4]) == gs.load(tmp_path / "unbroken").predict([3, 4])
    assert "Wrote 90 rows" in cli("predict", run, "--out", tmp_path / "p.csv", "--device cpu").stdout
    with pytest.raises(gs.InputError, match=f"{s3}/one holds a run with --hidden 8, not 9.*another --checkpoints"):
        gs.train(typed.parts(2), out=run, hidden=9)
    with pytest.raises(gs.InputError, match=f"{s3}/one holds the checkpoints of the run in {run}"):
        gs.train(typed.parts(2), out=tmp_path / "other", checkpoints=f"{s3}/one")


@pytest.fixture
def proxy(s3, monkeypatch):
    """Stands between this test's S3 clients and the server. botocore's own retries are off, to save their time."""
    with failing_proxy(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")  # so that bodies have a length
        yield server


def test_every_call_outlasts_a_short_outage(s3, proxy):
    def after_outage(call, *arguments, failures=(UNAVAILABLE, UNAVAILABLE)):
        left = list(failures)
        proxy.failure = lambda method, path: left.pop() if left else None
        result = call(*arguments)
        assert not left
        return result

    store = UrlStore(f"{s3}/short")
    after_outage(store.write, "a/x", b"content")
    assert after_outage(store.read, "a/x") == b"content"
    assert after_outage(store.read, "a/x", failures=[HANG_UP, HANG_UP]) == b"content"
    assert after_outage(store.sizes, "a") == {"x": 7}
    after_outage(store.remove, "a")
    assert store.sizes("a") == {}


def test_an_outage_is_a_crash_and_a_refusal_is_a_mistake(s3, proxy):
    proxy.failure = lambda method, path: UNAVAILABLE
    with pytest.raises(Crash, match=r"Please try again\. The storage service has failed for 1 seconds") as caught:
        UrlStore(f"{s3}/long", timeout=1).write("x", b"")
    assert "credentials" not in str(caught.value) and caught.value.exit_code == 1
    proxy.failure = lambda method, path: DENIED
    with pytest.raises(gs.InputError, match="credentials"):  # at once, or this would take a day
        UrlStore(f"{s3}/long", timeout=86_400).write("x", b"")


def test_a_long_outage_restarts_the_job_from_its_checkpoint(s3, proxy, plain, tmp_path):
    settings = {"model": "sage", "hidden": 4, "fanout": 2, "epochs": 2, "device": "cpu"}
    train_here(plain.parts(2), tmp_path / "unbroken", **settings)
    probes = set()

    def fail_until_the_restart(method, path):
        if method == "PUT" and ".probe-" in path:  # each attempt begins with one
            probes.add(path)
        return UNAVAILABLE if len(probes) == 1 and "000002" in path else None

    proxy.failure = fail_until_the_restart
    flags = f"--model sage --hidden 4 --fanout 2 --epochs 2 --device cpu --timeout 10 --checkpoints {s3}/restarted"
    done = cli("train", plain.parts(2), "--out", tmp_path / "run", flags)
    assert "Restarting the job (1 of 3)" in done.stderr and "Resuming from the checkpoint at step 1" in done.stdout
    assert "credentials" not in done.stderr
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_delete_that_s3_refuses_is_seen(s3, proxy, plain, tmp_path):
    def refuse_deletes(method, path):
        return {"POST": NOT_DELETED, "DELETE": DENIED}.get(method)

    place = f"{s3}/undeletable"
    with gs.connect(plain.parts(2), out=tmp_path, checkpoints=place, device="cpu") as job:
        job.save(step=1)
        job.save(step=2)
        proxy.failure = refuse_deletes
        with pytest.warns(UserWarning, match=f"piling up. Cannot remove {place}/checkpoints/000001.*Access Denied"):
            job.save(step=3)
        with pytest.raises(gs.InputError, match="Cannot remove"):  # a new job finds out before it trains
            gs.connect(plain.parts(2), out=tmp_path, checkpoints=place, device="cpu")
        proxy.failure = lambda method, path: NOT_DELETED if method == "POST" else None
        job.save(step=4)
    assert sorted(UrlStore(place).sizes("checkpoints")) == ["000003", "000004"]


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
    shutil.move(run / "checkpoints", shared / "checkpoints")
    done = cli("train", typed.parts(2), "--out", run, "--epochs 2 --local-hosts 2 --device cpu --checkpoints", shared)
    assert "Resuming" in done.stdout and not list(shared.glob(".*"))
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
        train_here(plain.parts(2), tmp_path / out, epochs=1, device="cpu", **settings)

    train("mine", hidden=4, checkpoints=str(tmp_path / "own"))
    train("other", hidden=8, checkpoints=str(tmp_path / "others"))
    weights = (tmp_path / "mine/model.pt").read_bytes()
    with pytest.raises(gs.InputError, match="holds the checkpoints of the run in"):
        train("mine", checkpoints=str(tmp_path / "others"))
    (tmp_path / "others/graphshard-owner.json").unlink()  # as the first releases left them
    with pytest.raises(gs.InputError, match="holds other checkpoints than those of"):
        train("mine", checkpoints=str(tmp_path / "others"))
    (tmp_path / "own").rename(tmp_path / "moved")
    with pytest.raises(gs.InputError, match="holds other checkpoints than those of"):
        train("mine", checkpoints=str(tmp_path / "others"))
    with pytest.raises(gs.InputError, match="which has none now"):
        train("mine")
    assert (tmp_path / "mine/model.pt").read_bytes() == weights
    train("mine", checkpoints=str(tmp_path / "moved"))
    assert len(losses(tmp_path / "mine")) == 1
