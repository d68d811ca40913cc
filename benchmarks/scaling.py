"""What loading costs from 2 to 16 hosts, on the medium graph. See docs/scaling.md for the method."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.common import GRAPHSHARD, HERE, WORK, MemoryMeter, check, once, print_table, run
from benchmarks.namespaces import cluster_flags, namespaces

HOSTS = [2, 4, 8, 16]
MOST_CALLS = 20  # for 1,000 seeds, on 16 hosts
MOST_CPU = 1.7  # for a seed on 16 hosts, over that on 2


def measure(count: int, trainers: int) -> dict[str, float]:
    """The calls, bytes and CPU seconds for a seed, and the largest host's memory."""
    source = common.generated_graph("medium")
    name = f"medium-{count}-float32"
    parts = once(WORK / name, lambda out: run(*GRAPHSHARD, "partition", source, "--parts", count, "--out", out))
    with namespaces(count) as hosts, tempfile.TemporaryDirectory(dir=WORK) as folder:
        flags = [*cluster_flags(hosts, Path(folder)), "--timeout", 600]  # the hosts queue for two cores
        flags += ["--trainers-per-host", trainers]
        with MemoryMeter([host.processes for host in hosts], every=2, with_mapped=True) as memory:
            printed = run(*GRAPHSHARD, "launch", parts, *flags, "--", HERE / "scaling_trainer.py")
    found = json.loads(printed.splitlines()[-1])
    return {name: found[name] / found["seeds"] for name in ("calls", "bytes", "cpu")} | {"memory": memory.peak()}


def cells(found: dict[str, float]) -> list[str]:
    return [
        f"{1000 * found['calls']:.1f}",
        f"{found['bytes'] / 1e3:.1f}",
        f"{1e6 * found['cpu']:.0f}",
        f"{found['memory'] / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=HOSTS)
    parser.add_argument("--trainers", type=int, default=1, help="for each host")
    args = parser.parse_args()
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    header = ["Hosts", "Calls for 1,000 seeds", "kB a seed", "CPU microseconds a seed", "GB a host, with mapped files"]
    results = {count: measure(count, args.trainers) for count in args.hosts}
    print_table(header, [[count, *cells(found)] for count, found in results.items()])
    if {2, 16} <= set(results):
        calls = 1000 * results[16]["calls"]
        growth = results[16]["cpu"] / results[2]["cpu"]
        check(f"16 hosts make {calls:.1f} calls for 1,000 seeds; the goal is {MOST_CALLS}", calls <= MOST_CALLS)
        check(f"a seed costs {growth:.2f} times the CPU of 2 hosts; the goal is {MOST_CPU}", growth <= MOST_CPU)


if __name__ == "__main__":
    main()
