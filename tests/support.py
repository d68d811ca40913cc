"""Helpers for tests: running commands, waiting on conditions, and reading parts back."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import graphshard as gs
from graphshard.common.files import scratch_folder, write_atomically
from graphshard.partition.store.manifest import SPLIT_SHIFT, read_manifest
from graphshard.partition.store.part import Part

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "tests" / "scripts"
DATA = Path(os.environ.get("GRAPHSHARD_TEST_DATA", ROOT.parent / "shared" / "data"))
GRAPHSHARD = [sys.executable, "-m", "graphshard"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun"))]
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"no public graphs in {DATA}; set GRAPHSHARD_TEST_DATA")


def cut(source, out, parts=1, remarks=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gs.partition_graph(source, parts=parts, out=out, **options)
    if remarks is not None:
        remarks += [str(warning.message) for warning in caught]
    return out


def cut_files(folder, files, parts=1, **options):
    """Write `files` in a new subfolder, and cut the graph in its graph.yaml, or else in edges.csv and nodes.csv."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, content in files.items():
        if isinstance(content, np.ndarray):
            np.save(folder / name, content)
        else:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if "graph.yaml" in files:
        return cut(folder / "graph.yaml", folder / "parts", parts, **options)
    named = {"edges": "edges.csv", "nodes": "nodes.csv", "features": "x.npy", "labels": "y.npy"}
    given = {flag: str(folder / name) for flag, name in named.items() if name in files}
    return cut(None, folder / "parts", parts, **{**given, **options})


def read_with_remarks(folder, files, **options):
    """As `cut_files`, but returns the graph read back and all remarks as one text."""
    remarks = []
    return read_back(cut_files(folder, files, remarks=remarks, **options)), "\n".join(remarks)


def table(header, *columns):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def flip_bit(path, position):
    """`position` counts bits, and wraps around at the file's end."""
    with open(path, "r+b") as file:
        at = position // 8 % path.stat().st_size
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << position % 8]), at)


def result_of(run):
    return json.loads((run / "metrics.json").read_text())


def read_back(folder):
    """The stored graph under the user's IDs, read as docs/format.md describes it."""
    manifest = read_manifest(folder)
    parts = [Part(folder, manifest, index) for index in range(len(manifest.parts))]
    nodes, edges = [], []
    for part in parts:
        for index, kind in enumerate(manifest.node_types):
            for row, own_id in enumerate(part.user_ids(index).to_pylist()):
                at = len(nodes) - part.start
                label = part[f"labels-{index}"][row].tolist() if kind.labels else None
                if kind.labels and kind.labels.kind == "class":
                    label = kind.labels.names[label] if label >= 0 else None
                x = part[f"features-{index}"][row].tolist() if kind.features else None
                facts = {"key": int(part["node_key"][at]), "split": int(part["split"][at]), "part": part.index}
                nodes.append(SimpleNamespace(type=kind.name, id=own_id, x=x, label=label, **facts))
    for part in parts:
        for at, dst in enumerate(np.repeat(np.arange(part.start, part.stop), np.diff(part["indptr"]))):
            kind, flags = manifest.edge_types[part["edge_type"][at]], int(part["edge_flags"][at])
            has_x = manifest.edge_sets[kind.edge_set].features
            edges.append(
                SimpleNamespace(
                    type=kind.name,
                    src=nodes[part["src"][at]].id,
                    dst=nodes[dst].id,
                    key=int(part["edge_key"][at]),
                    views=flags & 3,
                    split=flags >> SPLIT_SHIFT,
                    x=part[f"edge_features-{kind.edge_set}"][part["edge_row"][at]].tolist() if has_x else None,
                    weight=float(part["edge_weight"][at]) if part.has("edge_weight") else None,
                )
            )
    by_key = sorted(nodes, key=lambda node: node.key)
    return SimpleNamespace(
        folder=folder, manifest=manifest, nodes=by_key, edges=sorted(edges, key=lambda e: (e.key, e.type, str(e.src)))
    )


@contextmanager
def served(folder, hosts, scratch, tls=False, **client_options):
    """Real servers in this process for hosts 1 and up, and host 0's client."""
    from graphshard.launcher.backends.choice import share_parts
    from graphshard.launcher.job.credentials import new_credentials
    from graphshard.server.client import GraphClient
    from graphshard.server.host import HostParts
    from graphshard.server.rpc.peer import Endpoint, Peer
    from graphshard.server.rpc.service import start_server

    manifest, credentials = read_manifest(folder), new_credentials(tls)
    own, *others = share_parts(len(manifest.parts), hosts)
    with ExitStack() as stack:
        endpoints, servers = [], []
        for index, parts in enumerate(others, 1):
            server, port = start_server(HostParts(folder, manifest, parts, scratch), "127.0.0.1:0", credentials, 2)
            stack.callback(server.stop)
            servers.append(server)
            endpoints.append(Endpoint(f"h{index}", f"127.0.0.1:{port}", parts))
        peers = [Peer(endpoint, credentials, manifest.fingerprint, 30) for endpoint in endpoints]
        client = GraphClient(HostParts(folder, manifest, own, scratch), peers, **client_options)
        stack.callback(client.close)
        yield SimpleNamespace(
            client=client, endpoints=endpoints, credentials=credentials, servers=servers, manifest=manifest
        )


def keys_of(job, batch):
    """Each input node's key, from the stored keys and so independently of its features."""
    from graphshard.server.tables import key_table

    return job._components.client.fetch(key_table(job._components.manifest), batch._subgraph.nodes)


class InThisProcess:
    """A workflow's `runner` that runs its one trainer here, since starting processes costs seconds."""

    training = None

    def __call__(self, graph, cluster, program):
        from graphshard.launcher.host.programs import run_program
        from graphshard.launcher.protocol.messages import RunTraining
        from graphshard.trainer.alone import open_alone
        from graphshard.trainer.run.store import FolderStore
        from graphshard.trainer.run.supervisor import Supervisor
        from graphshard.trainer.run.url_store import open_store
        from graphshard.trainer.selection import train

        supervisor = Supervisor(FolderStore(program.run), FolderStore(program.exchange))
        supervisor.shared = program.checkpoints and open_store(program.checkpoints, cluster.timeout)
        supervisor.source = program.source and open_store(program.source.location, cluster.timeout)
        warn_of_notice = supervisor.report
        supervisor.report = lambda event: (warn_of_notice(event), program.on_message(event))
        program.before_attempt()
        with scratch_folder(cluster.scratch) as scratch, ExitStack() as cleanup:
            components = open_alone(graph.folder, scratch, supervisor, cleanup, cluster.device, cluster.gpu_cache)
            if isinstance(program.order, RunTraining):
                self.training = train(components, program.order.config, program.order.choices)
            else:
                run_program(components, program.order)
        program.on_success()


def plain_model(parts):
    """The quick named model for this graph. Naming a model turns off the defaults from the data."""
    return "rgcn" if len(read_manifest(Path(parts)).edge_types) > 1 else "sage"


def train_here(parts, out, defaults=False, **settings):
    """The workflow of `graphshard train`, with its trainer in this process. Returns the finished `Training`.

    A new run with no `model` gets `plain_model`, unless `defaults` asks for the defaults from the data.
    """
    from graphshard.launcher.workflows.training import train

    has_own_settings = settings.get("init_from") or (Path(out) / "run.json").exists()
    if not (defaults or has_own_settings or settings.get("model")):
        settings["model"] = plain_model(parts)
    runner = InThisProcess()
    train(Path(parts), Path(out), None, settings, runner)
    return runner.training


def predict_here(parts, run, queries=None, out=None, **asked):
    """The workflow of `graphshard predict`, with its trainer in this process.

    `queries` is --pairs or --nodes, as the run and `top_k` imply. Returns the rows, unless `out` names a file for them.
    """
    import pyarrow.parquet as pq

    from graphshard.launcher.workflows.prediction import Asked, predict
    from graphshard.launcher.workflows.trained_run import open_run

    if queries:
        with open_run(Path(run)) as trained:
            asked["pairs" if trained.plan.seeds_are_edges and "top_k" not in asked else "nodes"] = Path(queries)
    with tempfile.TemporaryDirectory() as folder:
        written = Path(out or f"{folder}/out.parquet")
        predict(Path(run), written, Asked(graph=Path(parts), **asked), {}, InThisProcess())
        return None if out else pq.read_table(written).to_pylist()


def evaluate_here(run, **scored):
    """The workflow of `graphshard evaluate`, with its trainer in this process."""
    from graphshard.launcher.workflows.evaluation import Scored, evaluate

    return evaluate(Path(run), Scored(**scored), {}, InThisProcess())


def words(*arguments):
    """Strings are split at spaces, and anything else, such as a path or a one-item list, stays one word."""
    return [
        str(w)
        for item in arguments
        for w in (item.split() if isinstance(item, str) else item if isinstance(item, list) else [item])
    ]


def cli(*arguments, status=0, prefix=(), **options):
    done = subprocess.run(
        [*prefix, *GRAPHSHARD, *words(*arguments)],
        capture_output=True,
        text=True,
        timeout=380,
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


@contextmanager
def running(*arguments, prefix=(), program=GRAPHSHARD, **options):
    """A command in the background. `finish()` waits for it and returns its status and all that it printed."""
    with tempfile.TemporaryFile("w+") as output:
        command = [*prefix, *program, *words(*arguments)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

        def printed():
            return os.pread(output.fileno(), 1 << 24, 0).decode()

        def until(condition):
            def met():
                assert process.poll() is None, printed()[-4000:]
                return condition()

            return wait_for(met)

        try:
            yield SimpleNamespace(
                process=process, printed=printed, until=until, finish=lambda: (process.wait(300), printed())
            )
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} seconds"
        time.sleep(0.02)
    return result


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def losses(run):
    return [line["loss"] for line in read_lines(run / "log.jsonl")]


def processes(run, role=None, host=None):
    """The job's processes, as job.json lists them."""
    listed = json.loads((run / "job.json").read_text())["processes"]
    return [psutil.Process(p["pid"]) for p in listed if role in (None, p["role"]) and host in (None, p["host"])]


def with_descendants(roots):
    return {process for root in roots for process in (root, *root.children(recursive=True))}


def alive(candidates):
    found = []
    for process in candidates:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _as_lists(values):
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def assert_same_weights(first_run, second_run):
    import torch

    first, second = (torch.load(run / "model.pt", weights_only=True) for run in (first_run, second_run))
    assert first["model"]
    assert _as_lists(first.pop("labels", {})) == _as_lists(second.pop("labels", {}))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Gate:
    """Holds a run of tests/scripts/gated.py at chosen steps."""

    def __init__(self, folder, limit=None):
        self.folder, self.run = folder, folder / "run"
        model = f"{SCRIPTS / 'gated.py'}:Model"
        self.flags = words("--out", self.run, "--model", [model], "--env", [f"GATE={folder}"], "--device cpu")
        self.flags += words("--hidden 8 --fanout 3,3 --batch-size 2 --epochs 2 --checkpoint-every 4")
        folder.mkdir(exist_ok=True)
        if limit:
            self.hold_at(limit)

    def hold_at(self, step):
        write_atomically(self.folder / "limit", str(step))
        self.reached = lambda: len(losses(self.run)) == step

    def open(self):
        (self.folder / "limit").unlink()
