"""The SLURM back end: one srun step on each node of the current allocation."""

import os
import re
import shutil
import subprocess

from graphshard.errors import InputError
from graphshard.launcher.backends.config import Host, Reach

# srun takes these as options. They describe the whole job or its tasks, so a step of one task on one node would be
# refused, or get one task's share. The last ones would alter the streams that carry the agent's messages.
_INHERITED = (
    r"GPUS|(GPUS|NTASKS|CPUS|MEM|TRES)_PER_\w+|(GPU|CPU|TRES)_BIND\w*|(STEP_)?GRES|DISTRIBUTION|EXACT"
    r"|LABELIO|STD(IN|OUT|ERR)MODE"
)
_SRUN = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--kill-on-bad-exit=1", "--export=ALL", "--quiet"]
_SCONTROL_SECONDS = 60


def slurm_hosts(config: Reach, agent: list[str]) -> list[Host]:
    if config.local_hosts or not {"SLURM_JOB_ID", "SLURM_JOB_NODELIST"} <= os.environ.keys():
        return []
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise InputError("Run graphshard once in the batch script, without srun. It starts itself on every node.")
    nodes = _expand(os.environ["SLURM_JOB_NODELIST"])
    if not shutil.which("srun"):
        if len(nodes) > 1:
            raise InputError(f"The allocation has {len(nodes)} nodes, and srun is not on PATH. Add it, or use --hosts.")
        return [Host(nodes[0], agent, is_local=True)]
    cpu_flags, dropped = _cpu_flags()
    gpu_flags = _gpu_flags(nodes)
    clean_environment = ["env"]
    for name in os.environ:
        if re.fullmatch(f"(SLURM|SRUN)_({dropped})", name):
            clean_environment += ["-u", name]
    return [
        Host(node, [*clean_environment, *_SRUN, f"--nodelist={node}", *cpu_flags, *gpu_flags[node], *agent])
        for node in nodes
    ]


def _expand(nodelist: str) -> list[str]:
    import hostlist  # not scontrol, which containers lack

    return hostlist.expand_hostlist(nodelist)


def _cpu_flags() -> tuple[list[str], str]:
    """The flags that give a step all of the job's CPUs on its node, and a pattern of the variables to unset."""
    counts = set(re.findall(r"(\d+)(?:\(x\d+\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")))
    if len(counts) == 1:  # some versions of srun do not inherit the allocation's CPUs
        return [f"--cpus-per-task={counts.pop()}"], _INHERITED
    # SLURM 22.05 gives the larger nodes one core for --cpus-per-task, and a hint would bind to one thread.
    return ["--whole", "--cpu-bind=none"], f"{_INHERITED}|HINT|THREADS_PER_CORE"


def _gpu_flags(nodes: list[str]) -> dict[str, list[str]]:
    """What each node's step asks for. Otherwise it would repeat the job's request, such as --gpus=8, on one node."""
    held, asked = _generic_resources(nodes)
    gres = [f"--gres={','.join(asked)}"] if asked else []
    # A job that takes whole nodes holds all their GPUs, but may have asked for fewer on each, or for a share of one.
    asks_for_gpus_per_node = any(item.partition(":")[0] in ("gpu", "mps", "shard") for item in asked)
    if asks_for_gpus_per_node or not any(held.values()):
        return dict.fromkeys(nodes, gres)

    flags = {}
    for node in nodes:
        if held.get(node):
            # --gpus, because SLURM refuses a --gres or --gpus-per-node above the count of the job's poorest node.
            flags[node] = [*gres, f"--gpus={held[node]}"]
        else:
            flags[node] = gres or ["--gres=none"]
    return flags


def _generic_resources(nodes: list[str]) -> tuple[dict[str, int], list[str]]:
    """The number of GPUs that the job holds on each node, and the --gres items that it asked for on every node."""
    job = _describe_job()
    held: dict[str, int] = {}
    for nodelist, resources in re.findall(r"^\s+Nodes=(\S+) .*\bGRES=(\S*)", job, re.MULTILINE):
        counts = re.findall(r"(?:^|,)gpu:(?:[^:,]+:)?(\d+)(?=[(,]|$)", resources)
        held |= dict.fromkeys(_expand(nodelist), sum(map(int, counts)))
    if held:
        per_node = "".join(re.findall(r"^\s+TresPerNode=(\S+)", job, re.MULTILINE))
        return held, [re.sub("^gres[:/]", "", item).replace("=", ":") for item in per_node.split(",") if item]

    # The environment tells only of this node, so take the others to be like it.
    held = dict.fromkeys(nodes, int(os.environ.get("SLURM_GPUS_ON_NODE", "0")))
    return held, [f"gpu:{item}" for item in os.environ.get("SLURM_GPUS_PER_NODE", "").split(",") if item]


def _describe_job() -> str:
    """What scontrol says of this job, or "" where it is missing or gets no answer."""
    command = ["scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    # The task of an array that has the array's own ID brings up the other tasks too.
    records = re.split(r"^(?=JobId=)", done.stdout, flags=re.MULTILINE)
    return next((record for record in records if record.startswith(f"JobId={command[-1]} ")), "")
