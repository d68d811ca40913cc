"""`graphshard endpoint` under wrk, and on ratings that its parts lack. See docs/performance.md for the method."""

import argparse
import http.client
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from sklearn.metrics import roc_auc_score

import graphshard as gs
from benchmarks import scoring
from benchmarks.common import DATA, GRAPHSHARD, HERE, WORK, check, once, print_table, run, unmapped_bytes
from benchmarks.speed import our_parts

TOKEN = secrets.token_hex(16)
CLIENTS = 32
BODIES = 2000  # different ones, in each load
HEADER = ["Request", "Clients", "Requests a second", "p50, ms", "p99, ms", "CPU a request, ms"]
Body = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    process: psutil.Process
    port: int


@dataclass(frozen=True)
class Load:
    """What wrk measured, with percentiles in milliseconds, and the endpoint's CPU time meanwhile."""

    requests: int
    seconds: float
    failed: int
    p50: float
    p99: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return self.requests / self.seconds

    def row(self, name: str, clients: int) -> list[object]:
        cpu = 1000 * self.cpu_seconds / self.requests
        return [name, clients, f"{self.rate:,.0f}", f"{self.p50:.1f}", f"{self.p99:.1f}", f"{cpu:.2f}"]


@contextmanager
def started(ready: str, *arguments: object) -> Iterator[tuple[psutil.Process, re.Match[str]]]:
    """A graphshard command in the background, once it has printed a line that matches `ready`."""
    environment = {**os.environ, "GRAPHSHARD_TOKEN": TOKEN}
    process = subprocess.Popen([*GRAPHSHARD, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True)
    try:
        match = next(filter(None, (re.search(ready, line) for line in process.stdout)), None)
        if not match:
            sys.exit(f"graphshard {arguments[0]} did not start.")
        yield psutil.Process(process.pid), match
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def endpoint(trained: Path, *flags: object) -> Iterator[Endpoint]:
    with started(r":(\d+), as process", "endpoint", trained, "--port", 0, "--device", "cpu", *flags) as (
        process,
        match,
    ):
        yield Endpoint(process, int(match[1]))


def wrk(target: Endpoint, bodies: list[Body], clients: int, seconds: int) -> Load:
    """Each client sends its next request as soon as its last is answered. Any failure ends the benchmark."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("".join(json.dumps(body) + "\n" for body in bodies))
        file.flush()
        flags = ["--threads", 1, "--connections", clients, "--duration", seconds, "--timeout", 60]
        flags += ["--script", HERE / "endpoint.lua", "--header", f"Authorization: Bearer {TOKEN}"]
        cpu_before = sum(target.process.cpu_times()[:2])
        printed = run("wrk", *flags, f"http://127.0.0.1:{target.port}/predict", "--", file.name)
    load = Load(**json.loads(printed.splitlines()[-1]), cpu_seconds=sum(target.process.cpu_times()[:2]) - cpu_before)
    if load.failed or not load.requests:
        sys.exit(f"Requests failed:\n{printed}")
    return load


def post(connection: http.client.HTTPConnection, path: str, body: Body) -> Body:
    connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {TOKEN}"})
    response = connection.getresponse()
    reply = json.loads(response.read())
    if response.status != 200:
        sys.exit(f"{body} got {response.status}: {reply}")
    return reply


def ratings() -> tuple[list[Body], int]:
    """All ratings in time order, and how many of them are the first 85%."""
    rows = pyarrow.csv.read_csv(DATA / "bitcoin_otc/edges.csv.gz").sort_by("timestamp").to_pylist()
    return rows, int(0.85 * len(rows))


def trained_on(count: int, epochs: int | None) -> Path:
    """A run with the defaults, on parts that hold the first `count` ratings. Its splits begin at 70% and 85% of all."""
    rows, known = ratings()

    def train(folder: Path) -> None:
        folder.mkdir()
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows[:count]), folder / "ratings.csv")
        graph = yaml.safe_load((HERE.parent / "examples/bitcoin_otc.yaml").read_text())
        graph["edges"]["rates"]["file"] = "ratings.csv"
        (folder / "graph.yaml").write_text(yaml.safe_dump(graph))
        flags = ["--parts", 2, "--val-from", rows[int(0.7 * len(rows))]["timestamp"]]
        if count > known:
            flags += ["--test-from", rows[known]["timestamp"]]
        run(*GRAPHSHARD, "partition", folder / "graph.yaml", "--out", folder / "parts", *flags)
        flags = ["--epochs", epochs] if epochs else []
        run(*GRAPHSHARD, "train", folder / "parts", "--out", folder / "run", "--device", "cpu", *flags)

    return once(WORK / f"endpoint-bitcoin-{count}-{epochs or 'default'}", train) / "run"


def pair(row: Body) -> Body:
    return {"src": [row["src"]], "dst": [row["dst"]], "time": row["timestamp"]}


def replay(options: argparse.Namespace) -> list[bool]:
    """Score each of the last 15% of the ratings, and only then send it to be kept."""
    rows, known = ratings()
    later = rows[known:][: options.ratings]
    scores = []
    with (
        endpoint(trained_on(known, options.epochs), "--unknown", "new") as target,
        closing(http.client.HTTPConnection("127.0.0.1", target.port, timeout=60)) as connection,
    ):
        begun = time.perf_counter()
        for row in later:
            scores += [found["probability"] for found in post(connection, "/predict", pair(row))["predictions"]]
            post(connection, "/rows", {"new": {"rates": [row]}})
        seconds = time.perf_counter() - begun

    with gs.load(trained_on(len(rows), options.epochs), device="cpu") as model:
        src, dst, times = ([row[name] for row in later] for name in ("src", "dst", "timestamp"))
        offline_scores = model.predict_pairs(src, dst, time=times)["probability"].to_numpy()
    is_negative = [row["rating"] < 0 for row in later]
    online = roc_auc_score(is_negative, scores)
    offline = roc_auc_score(is_negative, offline_scores)
    traders = {row[end] for row in rows[:known] for end in ("src", "dst")}
    with_new = sum(row["src"] not in traders or row["dst"] not in traders for row in later)
    table = [["Through the endpoint, on the first 85%", f"{online:.4f}"], ["Offline, on all", f"{offline:.4f}"]]
    print_table([f"The last {len(later):,} ratings", "ROC AUC"], table)
    print(
        f"{with_new:,} had a trader that the parts lack. Scoring and keeping took {1000 * seconds / len(later):.1f} ms."
    )
    return [
        check(f"the ROC AUC differs by {abs(online - offline):.4f}; goal 0.01", abs(online - offline) <= 0.01),
        check(f"{len(later) - len(scores)} ratings were skipped; goal 0", len(scores) == len(later)),
    ]


def python_call_milliseconds(trained: Path, bodies: list[Body], seconds: int) -> float:
    """The median time of the same questions as calls in this process."""
    times = []
    with gs.load(trained, device="cpu") as model:
        model.warm_up()
        while sum(times) < seconds:
            body = bodies[len(times) % len(bodies)]
            begun = time.perf_counter()
            model.predict_pairs(body["src"], body["dst"], time=body["time"])
            times.append(time.perf_counter() - begun)
    return 1000 * median(times)


def load(options: argparse.Namespace) -> list[bool]:
    """One client and many, on the bitcoin_otc model, and then its memory over many requests."""
    rows, known = ratings()
    trained = trained_on(known, options.epochs)
    plain = [pair(row) for row in rows[known - BODIES : known]]
    with_rows = [
        pair(row) | {"new": {"rates": [last]}}
        for last, row in zip(rows[known:], rows[known + 1 :][:BODIES], strict=False)
    ]
    call = python_call_milliseconds(trained, plain, options.seconds)
    table = []
    loads = {}
    with endpoint(trained, "--unknown", "new") as target:
        for name, bodies in {"A pair": plain, "A pair and a new row": with_rows}.items():
            wrk(target, bodies, CLIENTS, 1)
            for clients in (1, CLIENTS):
                loads[name, clients] = wrk(target, bodies, clients, options.seconds)
                table.append(loads[name, clients].row(name, clients))
        mixed = [body for both in zip(plain, with_rows, strict=True) for body in both]
        sizes = [unmapped_bytes(target.process) / 2**20]
        sent = 0
        while sent < options.requests:
            sent += wrk(target, mixed, CLIENTS, options.seconds).requests
            sizes.append(unmapped_bytes(target.process) / 2**20)
    print_table(HEADER, table)
    print(f"The call in Python takes {call:.1f} ms. Memory in MiB: {', '.join(f'{size:.0f}' for size in sizes)}.")
    cost = loads["A pair", 1].p50 / call
    gain = loads["A pair", CLIENTS].rate / loads["A pair", 1].rate
    growth = max(sizes) / sizes[0] - 1
    return [
        check(f"one request takes {cost:.2f} times the call; goal 1.5", cost <= 1.5),
        check(f"{CLIENTS} clients get {gain:.1f} times the rate of one; goal 5", gain >= 5),
        check(f"memory grew by {growth:.1%} over {sent:,} requests; goal 3%", growth <= 0.03),
    ]


def servers(options: argparse.Namespace) -> list[bool]:
    """The model of `benchmarks.scoring` on the medium graph: from mapped parts, and through two hosts' servers."""
    parts = our_parts("float32")
    trained = once(WORK / "scoring-run", scoring.trained)
    ids = pq.read_table(parts / "part-0000/ids-0.parquet")["id"].to_pylist()
    ids += pq.read_table(parts / "part-0001/ids-0.parquet")["id"].to_pylist()
    bodies = [{"ids": [ids[row]]} for row in np.random.default_rng(0).choice(len(ids), BODIES)]
    table = []
    scores = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "servers.json")
        with started("Ctrl-C", "serve", parts, "--local-hosts", 2, "--out", file):
            for name, flags in {"An ID, from mapped parts": [], "An ID, through servers": ["--servers", file]}.items():
                with (
                    endpoint(trained, *flags) as target,
                    closing(http.client.HTTPConnection("127.0.0.1", target.port, timeout=60)) as connection,
                ):
                    scores.append(
                        [post(connection, "/predict", body)["predictions"][0]["score"] for body in bodies[:20]]
                    )
                    table += [wrk(target, bodies, count, options.seconds).row(name, count) for count in (1, CLIENTS)]
                    print(f"{name}: the endpoint holds {unmapped_bytes(target.process) / 2**20:.0f} MiB.")
    print_table(HEADER, table)
    return [check("the servers give the same scores", np.allclose(*scores, rtol=0, atol=1e-5))]


def main() -> None:
    parts = {part.__name__: part for part in (replay, load, servers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="Run one part.")
    parser.add_argument("--seconds", type=int, default=10, help="Of each load.")
    parser.add_argument("--requests", type=int, default=100_000, help="Over which memory is watched.")
    parser.add_argument("--ratings", type=int, help="Replay only this many.")
    parser.add_argument("--epochs", type=int, help="Train for only this many.")
    options = parser.parse_args()
    results = [met for name, part in parts.items() if options.only in (None, name) for met in part(options)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
