"""Whole jobs on local hosts, through the command line."""

import csv
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest

from tests import simulated_gpu
from tests.support import (
    SCRIPTS,
    Gate,
    alive,
    cli,
    cut,
    cut_files,
    losses,
    processes,
    read_lines,
    running,
    table,
    train_here,
    wait_for,
    with_descendants,
)

IDS = ["007", "7", "NA", "a,b", "Zoë", "null", 'say "hi"', "1e3", "<script>", "x y", "-0", "🙂"]
LABELS = ["<b>&", "Ünï, cöde"]
SETTINGS = "--model sage --hidden 8 --fanout 2 --batch-size 2 --epochs 12 --lr 0.05 --dropout 0 --device cpu"


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A finished run on awkward IDs and labels, in a folder with an awkward name and a trap for imports."""
    folder = tmp_path_factory.mktemp("odd") / "it's <here> $HOME"
    folder.mkdir()
    (folder / "torch.py").write_text("raise SystemExit('the working folder shadowed a library')")
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    nodes = [[name, LABELS[i % 2], splits[i], i % 2] for i, name in enumerate(IDS)]
    write_csv(folder / "nodes.csv", [["id", "label", "split", "x"], *nodes])
    write_csv(folder / "edges.csv", [["src", "dst"], *zip(IDS, IDS[2:] + IDS[:2], strict=True)])
    cut(None, folder / "parts", 4, edges=str(folder / "edges.csv"), nodes=str(folder / "nodes.csv"), features="x")
    done = cli("train parts --out <run> --local-hosts 2 --tensorboard", SETTINGS, cwd=folder)
    return SimpleNamespace(folder=folder, run=folder / "<run>", printed=done.stdout)


@pytest.mark.xdist_group("odd")
class TestAFinishedRun:
    def test_predictions_have_the_users_ids_and_labels(self, odd):
        cli("predict <run> --out p.parquet --embeddings --local-hosts 2 --device cpu", cwd=odd.folder)
        rows = pq.read_table(odd.folder / "p.parquet").to_pylist()
        expected = [(name, LABELS[i % 2]) for i, name in enumerate(IDS)]
        assert sorted((row["id"], row["prediction"]) for row in rows) == sorted(expected)
        assert all(0.5 < row["score"] <= 1 and row["embedding"] for row in rows)
        assert "already exists" in cli("predict <run> --out p.parquet", cwd=odd.folder, status=2).stderr

    def test_each_epoch_says_where_its_time_went(self, odd):
        assert len(re.findall(r"seeds/s; seconds: sample .* sync .*; remote \d+%, cache hits", odd.printed)) == 12
        assert odd.printed.count("is the bottleneck") == 12
        assert not (odd.run / "job.json").exists()

    def test_the_report_stands_alone_and_escapes_names(self, odd):
        page = (odd.run / "report.html").read_text()
        assert "Run: &lt;run&gt;" in page and "&lt;here&gt;" in page and "<here>" not in page
        assert not re.search(r"<script|<link|src=|href=|url\(", page)
        metrics = json.loads((odd.run / "metrics.json").read_text())["val"]
        assert page.count("<svg") == 3 + len(metrics)  # the loss, the speed, calibration, and each validation metric
        test = json.loads((odd.run / "metrics.json").read_text())["test"]
        assert f"<td>{test['loss']:.4f}</td>" in page and "<td>--hidden</td><td>8</td>" in page
        assert "--heads" not in page

    def test_tensorboard_has_every_loss(self, odd):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(odd.run / "tensorboard")).Reload()
        assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(odd.run))
        assert len(events.Scalars("val/accuracy")) == 12

    def test_another_model_or_graph_is_refused_by_name(self, odd, plain):
        before = losses(odd.run)
        done = cli("train parts --out <run>", SETTINGS, "--hidden 9", cwd=odd.folder, status=2)
        assert "holds a run with --hidden 8, not 9" in done.stderr
        done = cli("train", plain.parts(4), "--out", odd.run, SETTINGS, status=2)
        assert "holds a run on graph" in done.stderr
        done = cli("predict", odd.run, "--graph", plain.parts(4), "--out", odd.folder / "q.csv", status=2)
        assert "node (1 features), and this graph has node (8 features)" in done.stderr
        assert losses(odd.run) == before


def test_an_exception_ends_the_job_with_its_traceback_first(plain, tmp_path):
    gate = Gate(tmp_path)
    done = cli("train", plain.parts(4), gate.flags, "--local-hosts 2 --model-args fails_on_rank=1", status=1)
    assert done.stderr.startswith("graphshard: Rank 1 on host local-1 failed:\nTraceback")
    assert done.stderr.endswith("ZeroDivisionError: on the third step\n") and done.stderr.count("Traceback") == 1
    assert "ZeroDivisionError" in (gate.run / "logs/rank-1.log").read_text()
    assert "Restarting" not in done.stderr


def test_a_running_job_is_private_and_ctrl_c_leaves_no_process(plain, tmp_path):
    gate = Gate(tmp_path, limit=6)
    flags = [plain.parts(4), "--local-hosts", "2", "--scratch", tmp_path / "scratch"]
    with running("train", flags, gate.flags) as job:
        job.until(gate.reached)
        family = with_descendants([psutil.Process(job.process.pid)])
        assert len(processes(gate.run)) == 6 and set(processes(gate.run)) < family
        listening = [c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert len(listening) >= 3 and {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert "Another job is running" in cli("train", flags, gate.flags, status=2).stderr

        job.process.send_signal(signal.SIGINT)
        status, printed = job.finish()
    assert status == 130 and "Traceback" not in printed
    wait_for(lambda: not alive(family), 5)
    assert not list((tmp_path / "scratch").iterdir())
    assert "stopped at step 6" in (gate.run / "report.html").read_text()
    assert json.loads((gate.run / "checkpoints/000001/manifest.json").read_text())["step"] == 4


def test_a_script_gets_its_arguments_and_never_shows_the_token(plain, tmp_path):
    parts, file, run = plain.parts(4), tmp_path / "servers.json", tmp_path / "run"
    arguments = ["--log", "x", "--r", "3", 'it\'s "two words"', "$HOME", "--help"]
    with running("serve", parts, "--local-hosts 2 --out", file) as servers:
        servers.until(file.exists)
        token = json.loads(file.read_text())["token"]
        assert file.stat().st_mode & 0o077 == 0
        command = ["launch", parts, "--local-hosts 2 --out", run, "--servers", file, "--", SCRIPTS / "looks_around.py"]
        assert "Rank 1 on host local-1 exited with code 7" in cli(*command, arguments, status=7).stderr
        visible = [p.cmdline() for p in with_descendants([psutil.Process(servers.process.pid)])]
        servers.process.send_signal(signal.SIGINT)
        status, printed = servers.finish()
    assert status == 0 and not file.exists()
    (seen,) = read_lines(run / "logs/rank-0.log")
    assert seen["arguments"] == arguments and "num_workers=0" in seen["in a fork"]
    assert len(seen["processes"]) >= 3
    assert token not in f"{visible}{printed}" + "".join(log.read_text() for log in (run / "logs").iterdir())


def test_doctor_passes_a_sound_cluster_and_names_a_damaged_part(plain, tmp_path):
    parts = shutil.copytree(plain.parts(4), tmp_path / "parts")
    printed = cli("doctor", parts, "--local-hosts 2 --self-test --out", tmp_path / "report.json").stdout
    assert printed.count("matches the CPU's results") == 4 and (tmp_path / "report.json").exists()
    assert "has parts 2 to 3" in printed and printed.endswith("All is well.\n")
    (parts / "part-0003/src.npy").write_bytes(b"")
    first, second = cli("doctor", parts, "--local-hosts 2", status=1).stdout.split("local-1\n")
    assert "PROBLEM" not in first and "part-0003/src.npy has 0 bytes" in second
    assert "part-0003/src.npy has 0 bytes" in cli("train", parts, "--out", tmp_path / "run", status=2).stderr


def test_a_folder_that_is_no_run_is_left_alone(plain, tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    assert "model.pt would be overwritten" in cli("train", plain.parts(4), "--out", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_link_run_resumes_with_its_own_settings_and_predicts_under_the_users_ids(typed, tmp_path):
    parts, flags = typed.parts(4, edge_split="0.8,0.1,0.1"), "--local-hosts 2 --device cpu"
    settings = {"task": "link", "target": "writes", "hidden": 8, "batch_size": 100, "negatives": 3}
    train_here(parts, tmp_path / "run", **settings, epochs=1)
    train_here(parts, tmp_path / "unbroken", **settings, epochs=2)
    (tmp_path / "run.yaml").write_text("tensorboard: true\ncheckpoint_every: 1\n")
    cli("train", parts, "--out run --epochs 2 --config run.yaml --no-tensorboard --device cpu", cwd=tmp_path)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), abs=1e-5)
    assert not (tmp_path / "run/tensorboard").exists()

    (tmp_path / "authors.csv").write_text("id\na3\na7\n")
    done = cli("predict run --nodes authors.csv --top-k 4 --out best.csv", flags, cwd=tmp_path)
    assert "(--known all)" in done.stdout
    with open(tmp_path / "best.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["src"], row["rank"]) for row in rows] == [(a, r) for a in ("a3", "a7") for r in "1234"]
    written = {(f"a{author}", str(paper)) for author, paper in zip(typed.author, typed.paper, strict=True)}
    assert not written & {(row["src"], row["dst"]) for row in rows}


def test_predictions_for_spreadsheets(tmp_path):
    import openpyxl

    ids = ["=1+1", "007", "@x", "<r>a</r>", "-5", "1e3"]
    files = {"nodes.csv": table("id,label,x", ids, ["+a", "b"] * 3, [0, 1] * 3), "edges.csv": "src,dst\n"}
    parts = cut_files(tmp_path, files, features="x", split="1,0,0")
    train_here(parts, tmp_path / "run", hidden=4, epochs=20, lr=0.1)
    command = ["predict", "run", "--graph", parts, "--device", "cpu", "--out"]
    assert "a spreadsheet runs as a formula" in cli(command, "p.csv", cwd=tmp_path, status=2).stderr
    cli(command, "p.csv --allow-formulas", cwd=tmp_path)
    assert "spreadsheet" not in cli(command, "p.xlsx", cwd=tmp_path).stderr
    with open(tmp_path / "p.csv") as file:
        header, *rows = csv.reader(file)
    sheet = list(openpyxl.load_workbook(tmp_path / "p.xlsx").active.rows)
    assert [row[0] for row in rows] == ids and {cell.data_type for row in sheet for cell in row[:2]} == {"s"}
    expected = [[*row[:2], *map(float, row[2:])] for row in rows]
    assert [[cell.value for cell in row] for row in sheet] == [header, *expected]


def test_a_model_too_large_for_memory_gets_one_line(plain, tmp_path):
    model = f"{SCRIPTS / 'gated.py'}:Model"
    done = cli(
        "train", plain.parts(2), "--out", tmp_path, "--model", [model], "--model-args hidden=10000000000000", status=2
    )
    assert "ran out of memory" in done.stderr and "Lower --hidden" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(("flags", "expected"), [("", "ib0 lo"), ("--interface lo", "=lo lo")])
def test_an_exported_interface_wins_unless_one_is_given(plain, tmp_path, flags, expected):
    (tmp_path / "show.py").write_text("import os\nprint(*(os.environ[f'{x}_SOCKET_IFNAME'] for x in ('NCCL', 'GLOO')))")
    done = cli(
        "launch", plain.parts(2), flags, "--", tmp_path / "show.py", env={**os.environ, "NCCL_SOCKET_IFNAME": "ib0"}
    )
    assert done.stdout == expected + "\n"


def test_an_exported_gloo_interface_is_used(plain, tmp_path):
    done = cli("train", plain.parts(2), "--out", tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": "nope0"}, status=1)
    assert "nope0" in done.stderr


def test_a_job_stops_if_it_cannot_use_the_gpus_that_it_was_given(plain, tmp_path):
    environment = {**simulated_gpu.environment(0), "CUDA_VISIBLE_DEVICES": "0"}
    done = cli("train", plain.parts(2), "--out", tmp_path, env=environment, status=2)
    assert "GPUs were asked for (CUDA_VISIBLE_DEVICES=0 on host local-0)" in done.stderr and not losses(tmp_path)


def test_a_trainer_that_raises_a_crash_is_restarted(plain, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import pathlib\n"
        "from graphshard.errors import Crash\n"
        "if not pathlib.Path('tried').exists():\n"
        "    pathlib.Path('tried').touch()\n"
        "    raise Crash('The bucket is away.')\n"
    )
    done = cli("launch", plain.parts(2), "--device cpu -- flaky.py", cwd=tmp_path)
    assert "Rank 0 on host local-0: The bucket is away.\nRestarting the job (1 of 3)." in done.stderr
