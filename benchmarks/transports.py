"""CPU seconds for each GB of rows between two hosts, both ends together. See docs/performance.md for the method."""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.common import GRAPHSHARD, HERE, WORK, check, first_release, print_table, run
from benchmarks.namespaces import cluster_flags, namespaces
from benchmarks.speed import our_parts

RELEASE, NOW = "The first release: grpcio", "A bulk socket"


def measure(transport: str, *flags: str, env: dict[str, str] | None = None) -> dict[str, float]:
    with namespaces(2) as hosts, tempfile.TemporaryDirectory(dir=WORK) as folder:
        cluster = [*cluster_flags(hosts, Path(folder)), "--cache", 0, *flags]
        script = [HERE / "transports_trainer.py", transport]
        printed = run(*GRAPHSHARD, "launch", our_parts("float32"), *cluster, "--", *script, env=env)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    results = {
        RELEASE: measure("own", env=first_release()),
        "Arrow Flight": measure("flight"),
        NOW: measure("own"),
        "grpcio with TLS, in the first release": measure("own", "--tls", env=first_release()),
        "A bulk socket with TLS": measure("own", "--tls"),
    }
    rows = [[name, f"{f['cpu_per_gb']:.2f}", f"{f['gb_per_second']:.2f}"] for name, f in results.items()]
    print_table(["Transport", "CPU s/GB", "GB/s into each host"], rows)
    share = results[NOW]["cpu_per_gb"] / results[RELEASE]["cpu_per_gb"]
    sys.exit(0 if check(f"{share:.2f} of the first release's CPU time; goal 0.5", share <= 0.5) else 1)


if __name__ == "__main__":
    main()
