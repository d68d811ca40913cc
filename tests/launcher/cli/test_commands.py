"""The commands that start no job."""

import json
import re
import subprocess
import sys

import pytest

import graphshard
from tests.support import cli, cut_files

HEAVY = {"torch", "numba", "duckdb", "dgl"}


def imported(*arguments):
    lines = cli(*arguments, prefix=["env", "PYTHONPROFILEIMPORTTIME=1"]).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines if line.startswith("import time:")}


@pytest.mark.parametrize("command", ["", "partition", "train"])
def test_help_imports_nothing_heavy(command):
    assert "typer" in (modules := imported(command, "--help")) and not modules & HEAVY


def test_partition_and_inspect_import_no_torch(plain, tmp_path):
    assert imported("partition", plain.folder / "graph.yaml", "--parts 2 --out", tmp_path) & HEAVY == {"numba"}
    assert not imported("inspect --verify", tmp_path) & HEAVY


def test_a_server_imports_no_torch():
    code = "import sys, graphshard.launcher.host.agent, graphshard.server.rpc.service\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_version():
    assert cli("--version").stdout == f"graphshard {graphshard.__version__}\n"


def test_inspect_counts_and_draws_a_known_cut(tmp_path):
    (owners := tmp_path / "owners.txt").write_text("0\n0\n0\n1\n")
    files = {"edges.csv": "src,dst\n0,1\n1,2\n2,3\n3,0\n", "graph.yaml": "edges: {e: {file: edges.csv, to: <i>}}"}
    parts = cut_files(tmp_path, files, 2, assignment=owners)
    summary = json.loads(cli("inspect", parts, "--json --html", tmp_path / "parts.html").stdout)
    balance = {"nodes": 1.5, "edges": 1.5, "train": 1}
    assert summary == {"parts": 2, "nodes": 4, "edges": 4, "cut": 0.5, "balance": balance}
    page = (tmp_path / "parts.html").read_text()
    assert "&lt;i&gt; (4)" in page and "<i>" not in page
    assert re.findall(r'edges">([\d.]+)%', page) == ["66.7", "33.3", "100.0", "0.0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere --out run", "nowhere holds no manifest.json"),
        ("train parts --out run --fanout 5,x", "--fanout: a fan-out is a count or `all`"),
        ("train parts --out run --cache lots", "--cache: 'lots' is not a size"),
        ("train parts --out run --local-hosts 2 --hosts h", "Give --local-hosts or --hosts, not both"),
        ("train parts --out run --hidden 1000000000", "--hidden: Input should be less than or equal to 1048576"),
        ("train parts --out run --config /dev/zero", "/dev/zero is over 1 MiB"),
        ("predict nowhere --out p.csv", "nowhere holds no checkpoint"),
        ("slurm train --account a;b", "'a;b' cannot be the job's account"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, arguments, message):
    done = cli(arguments, status=2, cwd=tmp_path)
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["partition", "train", "predict", "launch"])
def test_a_slurm_script_passes_text_on_as_text(tmp_path, command):
    arguments = ["my parts", "--out", "it's $(touch x) `touch y`\n#SBATCH --nodes=9", "\\1", "--"]
    (tmp_path / "graphshard").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (tmp_path / "graphshard").chmod(0o755)
    flags = ["--time", "1-00:00", "--account", "lab", "--cpus", "3", "--setup", f"PATH={tmp_path}:$PATH"]
    script = cli("slurm", command, flags, "--", arguments).stdout
    directives = re.findall(r"^#SBATCH (.*)", script.partition("export PATH")[0], re.MULTILINE)
    assert {"--time=1-00:00", "--account=lab", "--cpus-per-task=3"} < set(directives)
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.split("\0")[:-1] == [command, *arguments]
