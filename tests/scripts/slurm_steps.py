"""Runs a shell in place of each host's agent, and writes the GPUs and CPUs that it got to the file named."""

import json
import subprocess
import sys
from pathlib import Path

from graphshard.launcher.backends.config import HostsConfig
from graphshard.launcher.backends.slurm import slurm_hosts

steps = {}
for host in slurm_hosts(
    HostsConfig(), ["sh", "-c", 'echo "$SLURMD_NODENAME/$CUDA_VISIBLE_DEVICES/$SLURM_CPUS_ON_NODE"']
):
    printed = subprocess.run(host.command, stdout=subprocess.PIPE, text=True, timeout=30, check=True).stdout
    node, gpus, cpus = printed.split("/")
    steps[node] = [gpus, int(cpus)]
Path(sys.argv[1]).write_text(json.dumps(steps))
