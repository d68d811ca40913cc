"""`doctor --self-test`: runs small jobs on the cluster and on one CPU here, and compares them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.messages import Message
from graphshard.launcher.backends.choice import find_hosts
from graphshard.launcher.backends.config import ClusterConfig, JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.runner import run_job
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.protocol.messages import RunSelfTest
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.synthetic import write_small_graphs
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.events import SelfTested, Trained

# Without dropout, and with one global order, a run does not depend on the cluster's shape.
_COMMON = {"shuffle": "global", "dropout": 0, "hidden": 16, "fanout": [4, 4], "epochs": 1, "batch_size": 256}
_CASES: dict[str, dict[str, Any]] = {
    "node": {"task": "node", "model": "sage"},
    "node, bf16": {"task": "node", "model": "gat", "precision": "bf16"},
    "link": {"task": "link", "model": "rgcn", "precision": "float64", "batch_size": 1024},
    "graph": {"task": "graph", "model": "gin", "precision": "float64", "batch_size": 32},
}
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "bf16": 0.05}  # of a loss, relative to the CPU's
_LEAST_GRAPHS = 200


def run_self_test(cluster: ClusterConfig, report: dict[str, Any]) -> list[str]:
    """Print each finding and add it to `report`. Returns the names of the jobs whose results were wrong."""
    hosts = len(find_hosts(cluster))
    with tempfile.TemporaryDirectory(prefix="graphshard-self-test-") as name:
        folder = Path(name)
        source = write_small_graphs(folder / "graph", max(_LEAST_GRAPHS, hosts))
        options = AllOptions.model_validate({"parts": hosts, "split": "0.6,0.2,0.2", "edge_split": "0.8,0.1,0.1"})
        pipeline.partition(source, folder / "parts", options)
        graph = Graph.at(folder / "parts")
        cases = {name: _settings_of(case, graph) for name, case in _CASES.items()}

        found = _run(replace(graph, is_temporary=True), cluster, cases, folder / "cluster")
        report["gigabytes_per_second"] = found.gigabytes_per_second
        for path, rates in found.gigabytes_per_second.items():
            print(f"Speed of the {path}: {np.median(rates):.2f} GB/s a trainer; the slowest, {min(rates):.2f}")

        print("The same jobs on this machine:")
        with_same_global_batch = {
            name: case.model_copy(update={"batch_size": found.trained[name].batch_size}) for name, case in cases.items()
        }
        one_cpu = ClusterConfig.model_validate({"local_hosts": 1, "device": "cpu"})
        expected = _run(graph, one_cpu, with_same_global_batch, folder / "cpu")

    report["jobs"] = {
        name: _compare(name, found.trained[name], expected.trained[name], _TOLERANCES[case.precision])
        for name, case in cases.items()
    }
    return [name for name, job in report["jobs"].items() if not job["passed"]]


def _settings_of(case: dict[str, Any], graph: Graph) -> TrainConfig:
    return plan_run(TrainConfig.model_validate(_COMMON | case), graph.manifest).config


def _run(graph: Graph, cluster: ClusterConfig, cases: dict[str, TrainConfig], run: Path) -> SelfTested:
    run.mkdir()
    heard: list[Message] = []
    program = Program(RunSelfTest(cases=cases), run=run, keeps_logs=False, on_message=heard.append)
    # A restart would hide a crash, which is a finding.
    flags = cluster.model_dump(exclude_unset=True) | {"max_restarts": 0, "stage": None}
    run_job(graph, JobConfig.model_validate(flags), program)
    return next(message for message in heard if isinstance(message, SelfTested))


def _figures_of(run: Trained) -> np.ndarray:
    """Each step's loss, then the test split's loss or, for links, its mean reciprocal rank."""
    test_figure = next(run.test[name] for name in ("loss", "mrr", "sampled_mrr") if name in run.test)
    return np.array([*run.losses, test_figure])


def _compare(name: str, found: Trained, expected: Trained, tolerance: float) -> dict[str, Any]:
    """Print whether the cluster's job matches the CPU's, and return its entry in the report."""
    difference = float(np.max(np.abs(_figures_of(found) / _figures_of(expected) - 1)))
    passed = difference <= tolerance
    verdict = "matches" if passed else "PROBLEM: it does not match"
    print(f"Job {name!r}: {verdict} the CPU's results (off by {difference:.1e}; the limit is {tolerance:.0e})")
    return {"passed": passed, "difference": difference, "cluster": found._asdict(), "cpu": expected._asdict()}
