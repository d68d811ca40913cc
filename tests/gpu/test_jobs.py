"""Whole jobs whose agents and trainers see GPUs."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch

import graphshard as gs
from tests import simulated_gpu
from tests.scripts import trainings, without_dgl
from tests.support import ROOT, SCRIPTS, cli, losses, read_lines, result_of, words

EXACT = {"shuffle": "global", "dropout": 0, "hidden": 8, "fanout": [3, 2], "precision": "float64", "epochs": 1}
LINK = {"task": "link", "batch_size": 50}
ROUNDED = {**LINK, "hidden": 8, "fanout": [2, 2], "epochs": 2, "precision": "bf16", "model": "gat", "predict": True}
RUNS = {
    "node": {**EXACT, "batch_size": 4, "model": "gcn"},
    "link": {**EXACT, **LINK},
    "device": {**EXACT, **LINK, "sample_on": "device"},
    "unbroken": {**ROUNDED, "records": False},
    "broken": {**ROUNDED, "checkpoint_every": 2, "die_at": 5, "predict": False},
    "resumed": {**ROUNDED, "folder": "broken"},
}


@pytest.fixture(scope="module")
def four_ranks(typed, tmp_path_factory):
    """2 hosts of 2 simulated GPUs, and the same runs in one process on the CPU."""
    folder, parts = tmp_path_factory.mktemp("gpus"), typed.parts(4, edge_split="0.8,0.1,0.1")
    script = [SCRIPTS / "without_dgl.py", folder, json.dumps(RUNS)]
    done = cli("launch", parts, "--local-hosts 2 --out", folder / "run", "--", script, env=simulated_gpu.environment(4))
    with gs.connect(parts, out=folder / "alone") as job:
        own_losses = without_dgl.own_loop(job, 2)
        alone = {name: {**RUNS[name], "batch_size": 4 * RUNS[name]["batch_size"]} for name in ("node", "link")}
        trainings.run(job, folder / "alone", alone)
    return SimpleNamespace(folder=folder, printed=done.stderr, own_losses=own_losses)


@pytest.mark.xdist_group("four gpus")
class TestTwoHostsOfTwoGpus:
    def test_the_first_line_names_the_devices_and_each_rank_has_its_own(self, four_ranks):
        assert four_ranks.printed == "2 host(s) with 2 trainer(s) each, on 4 x Simulated GPU.\n"
        seen = [json.loads((four_ranks.folder / f"own-loop-{rank}.json").read_text()) for rank in range(4)]
        assert [each["device"] for each in seen] == [f"cuda:{rank}" for rank in range(4)]

    def test_a_scripts_own_loop_resumes_and_equals_the_cpus(self, four_ranks):
        ours = json.loads((four_ranks.folder / "own-loop-3.json").read_text())["losses"]
        assert len(ours) == 6 and ours == pytest.approx(four_ranks.own_losses, rel=1e-4)

    @pytest.mark.parametrize(("name", "alone"), [("node", "node"), ("link", "link"), ("device", "link")])
    def test_the_built_in_loop_equals_the_cpus(self, four_ranks, name, alone):
        ours, theirs = four_ranks.folder / name, four_ranks.folder / "alone" / alone
        assert losses(ours) and losses(ours) == pytest.approx(losses(theirs), abs=1e-9, rel=0)
        assert result_of(ours)["test"] == pytest.approx(result_of(theirs)["test"], abs=1e-7)

    def test_a_resumed_run_with_dropout_equals_an_unbroken_one(self, four_ranks):
        runs = [four_ranks.folder / name for name in ("broken", "unbroken")]
        assert losses(runs[0]) == losses(runs[1])
        rows = [[pq.read_table(path) for path in sorted(run.glob("rows-*"))] for run in runs]
        assert rows[0] == rows[1] and sum(map(len, rows[0])) == 136

    def test_only_the_sizes_of_embeddings_cross_the_cpus_group(self, four_ranks):
        """And no step makes the host wait, under DDP too."""
        for rank in range(4):
            steps = read_lines(four_ranks.folder / "unbroken" / f"gpu-{rank}.jsonl")
            assert steps[1:3] == [{"waits": 0, "host_collectives": 1}] * 2

    def test_one_rank_of_each_host_works_out_the_popular_nodes(self, four_ranks):
        hosts = sorted(int(path.suffix[1:]) // 2 for path in four_ranks.folder.glob("ranked-nodes.*"))
        assert hosts == [0, 1]


@pytest.mark.gpu
def test_the_commands_train_and_predict_on_gpus(plain, tmp_path):
    env = simulated_gpu.environment(2) if torch.cuda.get_device_name() == "Simulated GPU" else os.environ
    flags = "--model sage --hidden 16 --batch-size 16 --lr 0.03 --epochs 5 --precision bf16"
    printed = cli("train", plain.parts(2), "--out", tmp_path / "run", flags, env=env).stdout
    assert printed.startswith("1 host(s) with") and "on CPUs" not in printed
    cli("predict", tmp_path / "run", "--out", tmp_path / "p.parquet", "--device cuda --trainers-per-host 1", env=env)
    rows = pq.read_table(tmp_path / "p.parquet").to_pylist()
    right = [row["prediction"] == plain.label[i] for row in rows if plain.split[i := int(row["id"][1:])] == "test"]
    assert sum(right) / len(right) == pytest.approx(result_of(tmp_path / "run")["test"]["accuracy"]) and sum(right) > 40


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU-only torch")
def test_a_driver_that_torch_cannot_use_is_named(plain, tmp_path):
    (tmp_path / "nothing.py").touch()
    done = cli("launch", plain.parts(2), "--", tmp_path / "nothing.py", env=simulated_gpu.environment(0))
    first, warning = done.stderr.splitlines()
    assert first == "1 host(s) with 1 trainer(s) each, on CPUs." and not done.stdout
    assert "has an NVIDIA driver, but its torch" in warning and "is a CPU-only build. Install a CUDA build" in warning


@pytest.mark.parametrize("model", ["Blocks", "Cheb"])
def test_a_dgl_without_cuda_is_refused_before_the_cache_is_filled(dgl, simulated, plain, tmp_path, model):
    with gs.connect(plain.parts(2), out=tmp_path) as job:
        with pytest.raises(gs.InputError, match="This DGL is a CPU-only build"):
            trainings.run(job, tmp_path, {"run": {"model": f"{SCRIPTS / 'models.py'}:{model}"}})
        with pytest.raises(gs.InputError, match="This DGL is a CPU-only build"):
            job.wrap(dgl.nn.SAGEConv(2, 2, "mean"))
        assert not job._components.features._cached_tables
        with pytest.warns(UserWarning, match="This DGL is a CPU-only build"):
            gs.NodeLoader(job, fanout=[2])


def test_the_gpu_benchmark_runs(dgl, tmp_path):
    env = {**simulated_gpu.environment(1), "GRAPHSHARD_BENCHMARK_DIR": str(tmp_path)}
    command = [sys.executable, *words("-m benchmarks.gpu --nodes 1000 --epochs 1")]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(re.findall(r"^\|.*( [\d,]+ \| \d+% \|){2}$", done.stdout, re.MULTILINE)) == 13
    assert all(list(tmp_path.glob(f"gpu-1000-{dtype}/part-*/hops/*")) for dtype in ("float32", "int8"))
