"""The SLURM back end: one srun step on each node of the current allocation."""

import os
import re
import shutil

from graphshard.errors import InputError
from graphshard.launcher.backends.config import Host, HostsConfig


def slurm_hosts(config: HostsConfig, agent: list[str]) -> list[Host]:
    if config.local_hosts or not {"SLURM_JOB_ID", "SLURM_JOB_NODELIST"} <= os.environ.keys():
        return []
    import hostlist  # not scontrol, which containers lack

    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise InputError("Run graphshard once in the batch script, without srun. It starts itself on every node.")
    nodes = hostlist.expand_hostlist(os.environ["SLURM_JOB_NODELIST"])
    if not shutil.which("srun"):
        if len(nodes) > 1:
            raise InputError(f"The allocation has {len(nodes)} nodes, and srun is not on PATH. Add it, or use --hosts.")
        return [Host(nodes[0], agent, is_local=True)]
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [count for count, repeats in counts for _ in range(int(repeats or 1))]
    srun = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--kill-on-bad-exit=1", "--export=ALL", "--quiet"]
    # Some versions of srun do not inherit the allocation's CPUs.
    extras = [[f"--cpus-per-task={count}"] for count in cpus] if len(cpus) == len(nodes) else [[]] * len(nodes)
    return [
        Host(node, [*srun, f"--nodelist={node}", *extra, *agent]) for node, extra in zip(nodes, extras, strict=True)
    ]
