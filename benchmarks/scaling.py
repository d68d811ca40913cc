"""What loading costs from 2 to 16 hosts, on the medium graph. See docs/scaling.md for the method."""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.common import GRAPHSHARD, HERE, WORK, MemoryMeter, once, print_table, run
from benchmarks.namespaces import cluster_flags, namespaces

HOSTS = (2, 4, 8, 16)


def measure(count: int) -> list[object]:
    source = common.generated_graph("medium")
    name = f"medium-{count}-float32"
    parts = once(WORK / name, lambda out: run(*GRAPHSHARD, "partition", source, "--parts", count, "--out", out))
    with namespaces(count) as hosts, tempfile.TemporaryDirectory(dir=WORK) as folder:
        flags = [*cluster_flags(hosts, Path(folder)), "--timeout", 600]  # the hosts queue for two cores
        with MemoryMeter([host.processes for host in hosts], every=2, with_mapped=True) as memory:
            printed = run(*GRAPHSHARD, "launch", parts, *flags, "--", HERE / "scaling_trainer.py")
    found = json.loads(printed.splitlines()[-1])
    seeds = found["seeds"]
    return [
        count,
        f"{1000 * found['calls'] / seeds:.1f}",
        f"{found['bytes'] / seeds / 1e3:.1f}",
        f"{1e6 * found['cpu'] / seeds:.0f}",
        f"{memory.peak() / 1e9:.2f}",
    ]


def main() -> None:
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    header = ["Hosts", "Calls for 1,000 seeds", "kB a seed", "CPU microseconds a seed", "GB a host, with mapped files"]
    print_table(header, [measure(count) for count in HOSTS])


if __name__ == "__main__":
    main()
