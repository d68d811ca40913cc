"""Many hosts, and many trainers a host, give the losses of one process."""

import json

import pytest

import graphshard as gs
from benchmarks.namespaces import cluster_flags, namespaces
from tests.scripts import trainings
from tests.support import SCRIPTS, cli, losses

pytestmark = pytest.mark.cluster
EXACT = {"shuffle": "global", "dropout": 0, "hidden": 8, "fanout": [3, 2], "precision": "float64", "epochs": 2}
RUNS = {"node": {"batch_size": 32}, "link": {"task": "link", "batch_size": 640, "sampling": "labor"}}


def shared_among(ranks):
    return {name: {**EXACT, **run, "batch_size": run["batch_size"] // ranks} for name, run in RUNS.items()}


@pytest.mark.parametrize(("hosts", "trainers"), [(16, 1), (2, 4)])
def test_the_losses_are_those_of_one_host(plain, tmp_path, hosts, trainers):
    with gs.connect(plain.parts(1, edge_split="0.8,0.1,0.1")) as job:  # first, or every host would compile the kernels
        trainings.run(job, tmp_path / "one", shared_among(1))
    with namespaces(hosts) as spaces:
        flags = [*cluster_flags(spaces, tmp_path), "--trainers-per-host", trainers, "--cache", "90%", "--timeout", 300]
        script = [SCRIPTS / "trainings.py", tmp_path / "many", json.dumps(shared_among(hosts * trainers))]
        cli("launch", plain.parts(16, edge_split="0.8,0.1,0.1"), flags, "--", script)
    for name in RUNS:
        many, one = (losses(tmp_path / shape / name) for shape in ("many", "one"))
        assert len(many) >= 4 and many == pytest.approx(one, abs=1e-9, rel=0)
